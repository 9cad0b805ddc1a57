-- What the operations share.

local PLAIN, READ, WRITE, PERMIT = string.byte('prws', 1, 4)
local NOT_HELD = -1

-- The running command's companions come after this position in KEYS, up to the next.
local companions_start = commands + (counter and 1 or 0)
local companions_end = companions_start

-- While its slot moves, a command may come without its companions.
local function has_companions()
  return companions_end > companions_start
end

local function companion(index)
  if companions_start + index > companions_end then
    error('TRYAGAIN the slot is moving', 0)
  end
  return keys[companions_start + index]
end

local function has_flag(letter)
  return string.find(args[5], letter, 1, true) ~= nil
end

local function not_a_lock()
  error('WRONGTYPE the key is not a lock', 0)
end

local function is_holder(field)
  return string.find(field, ':%-?%d+$') or string.find(field, ':%-?%d+:write$')
end

-- Returns the lock's TTL and mode, or nothing if it is free.
local function state(key)
  local ttl = call('PTTL', key)
  -- Kvrocks goes on reporting the TTL of a hash that has been emptied.
  if ttl == -2 or call('EXISTS', key) == 0 then
    return
  elseif ttl == -1 then
    not_a_lock()
  end
  return ttl, call('HGET', key, 'mode')
end

-- Returns at least `count` of a hash's fields if it has so many, each followed by its value.
local function some_fields(key, count)
  local entries = try('HRANDFIELD', key, count, 'WITHVALUES')
  -- Redis 6.0 has no such command.
  return entries.err and call('HGETALL', key) or entries
end

-- Holders with different leases share one TTL, so it only grows. This writes even when nothing
-- changes, because WAIT vouches only for what the connection has written.
local function extend(key, ttl)
  local left = call('PTTL', key)
  call('PEXPIRE', key, left > tonumber(ttl) and integer(left) or ttl)
end
