-- Idempotency. One key is first a claim, which is a plain lock, and then the record. With a single
-- key, looking up and claiming is one step on every topology, even while a slot moves.

local function Records()
  -- A record that says only that the work was done is no larger than this. Even a full server takes it,
  -- since it replaces a claim, and a full server grants no more of those.
  local TINY_RECORD = 512

  -- How many more bytes of records this call returns among its locks.
  local record_room = 96 * 1024

  -- For a record that does not fit, it returns the size, and the caller fetches it apart from locks.
  local function claim(key, field, ttl)
    local bytes = call('HGET', key, 'record')
    if not bytes then
      return use(Acquiring).try_acquire(key, field, ttl, PLAIN, SKIP)
    elseif #bytes > record_room then
      return { #bytes }
    end
    record_room = record_room - #bytes
    return bytes
  end

  local function forget(key)
    if call('HDEL', key, 'record') == 0 then
      return NOT_HELD
    end
  end

  -- A claimant whose lease has ended still did the work, so it may record unless it has a successor.
  local function record(key, field, keep, bytes)
    if call('HEXISTS', key, 'record') == 0 then
      if call('HEXISTS', key, field) == 0 and call('EXISTS', key) == 1 then
        return NOT_HELD
      end
      if #bytes <= TINY_RECORD then
        -- A full server refuses only a script's first write, and only one that can take memory. This
        -- deletes nothing, but lets the next through.
        call('HDEL', key, 'record')
      end
      call('HSET', key, 'record', bytes)
      call('HDEL', key, field)
      use(Channels).publish(key, PLAIN, WAKE_ONE)
    end
    call('PEXPIRE', key, keep)
  end

  return { claim = claim, forget = forget, record = record }
end
