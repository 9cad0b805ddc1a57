-- Idempotency. One key is first a claim, which is a plain lock, and then the record. With a single
-- key, looking up and claiming is one step on every topology, even while a slot moves.

local function claim(key, field, ttl)
  return call('HGET', key, 'record') or acquire(key, field, ttl, PLAIN)
end

-- A claimant whose lease has ended still did the work, so it may record unless it has a successor.
local function record(key, field, keep, _, channel, bytes)
  if call('HEXISTS', key, 'record') == 0 then
    if call('HEXISTS', key, field) == 0 and call('EXISTS', key) == 1 then
      return NOT_HELD
    end
    call('HSET', key, 'record', bytes)
    call('HDEL', key, field)
    publish(channel, '0')
  end
  call('PEXPIRE', key, keep)
end
