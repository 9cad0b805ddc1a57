-- The lock: Redisson's hash, with one field for each lease.

local function holds(key, field, kind)
  if kind ~= READ and kind ~= WRITE then
    return call('HEXISTS', key, field) == 1
  elseif call('HEXISTS', key, field .. ':write') == 1 then
    return true
  elseif call('HEXISTS', key, field) == 0 then
    return false
  end
  -- A reader, or a writer that has become one.
  local alive = call('EXISTS', marker(key, field)) == 1
  if not alive then
    need_companions()
  end
  return alive, true
end

local function enter(key, field, ttl, kind)
  if kind == READ then
    call('SET', marker(key, field), '1', 'PX', ttl)
    call('HSET', key, 'mode', 'read', field, '1')
  elseif kind == WRITE then
    call('HSET', key, 'mode', 'write', field .. ':write', '1')
  else
    call('HSET', key, field, '1')
  end
end

local function renew(key, field, ttl, kind)
  local held, reading = holds(key, field, kind)
  if not held then
    return NOT_HELD
  end
  if reading then
    extend(marker(key, field), ttl)
  end
  extend(key, ttl)
end

-- Returns the lock's TTL and mode, or nothing if it is free.
local function state(key)
  local ttl = call('PTTL', key)
  if ttl == -1 then
    not_a_lock()
  elseif ttl ~= -2 then
    return ttl, call('HGET', key, 'mode')
  end
end

-- Returns nothing for a grant, or how many milliseconds to wait.
local function acquire(key, field, ttl, kind)
  if kind ~= PLAIN then
    need_companions()
  end
  local wait, mode = state(key)
  if wait and holds(key, field, kind) then
    draw_fence()
    return renew(key, field, ttl, kind)
  end
  if mode == 'read' and not moving() then
    wait = live_reader(key)
  end
  local shared = wait and mode == 'read' and kind == READ
  if shared then
    wait = nil
  end
  local has_line
  if not wait and kind ~= PLAIN then
    wait, has_line = turn(key, field, kind)
  end
  if wait then
    return wait
  end
  draw_fence()
  enter(key, field, ttl, kind)
  if shared then
    extend(key, ttl)
  else
    call('PEXPIRE', key, ttl)
  end
  if has_line then
    leave_line(key, field, kind)
  end
end

local function acquire_or_stand(key, field, ttl, kind, position)
  local wait = acquire(key, field, ttl, kind)
  if wait and kind ~= PLAIN then
    stand(key, field, ttl, kind, position)
  end
  return wait
end

-- Returns whether the field held the lock, and the message for the waiters if they should try.
local function leave_read_write(key, field)
  local wrote = call('HDEL', key, field .. ':write') == 1
  if not wrote then
    if call('HDEL', key, field) == 0 then
      return false
    end
    try('DEL', marker(key, field))
  end
  if call('HLEN', key) == 1 then
    call('DEL', key)
    return true, wrote and '1' or '0'
  end
  return true, not (wrote or moving() or live_reader(key)) and '0'
end

-- Returns how many processes listen, if any. An empty channel wakes nobody.
local function release(key, field, channel, kind)
  local held, message
  if kind == READ or kind == WRITE then
    held, message = leave_read_write(key, field)
  else
    held = call('HDEL', key, field) == 1
    message = held and '0'
  end
  if not held and kind ~= PLAIN and leave_line(key, field, kind) then
    message = '0'
  end
  local listeners = message and channel ~= '' and publish(channel, message)
  if not held then
    return NOT_HELD
  end
  return listeners ~= 0 and listeners or nil
end

local function downgrade(key, field, channel)
  need_companions()
  if call('HEXISTS', key, field .. ':write') == 0 then
    return NOT_HELD
  end
  enter(key, field, integer(math.max(call('PTTL', key), 1)), READ)
  call('HDEL', key, field .. ':write')
  publish(channel, '1')
end

local function join(key, field, ttl, kind, host)
  if kind == READ then
    need_companions()
    if call('HEXISTS', key, host .. ':write') == 1 then
      error('TRYAGAIN the downgrade has yet to arrive', 0)
    end
  end
  if not holds(key, host, kind) then
    return NOT_HELD
  end
  enter(key, field, ttl, kind)
  extend(key, ttl)
end
