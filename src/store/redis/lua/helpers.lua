-- What the operations share.

local PLAIN, READ, WRITE = string.byte('prw', 1, 3)
local NOT_HELD = -1

local function need_companions()
  if moving() then
    error('TRYAGAIN the slot is moving', 0)
  end
end

local function not_a_lock()
  error('WRONGTYPE the key is not a lock', 0)
end

local function is_holder(field)
  return string.find(field, ':%-?%d+$') or string.find(field, ':%-?%d+:write$')
end

-- Holders with different leases share one TTL, so it only grows. This writes even when nothing
-- changes, because WAIT vouches only for what the connection has written.
local function extend(key, ttl)
  if ttl ~= '0' then
    local left = call('PTTL', key)
    call('PEXPIRE', key, left > tonumber(ttl) and integer(left) or ttl)
  end
end

-- Wakes the waiters, and returns how many processes listen. A refusal by the ACL is no reason to
-- fail a release that has happened.
local function publish(channel, message)
  local listeners = try('PUBLISH', channel, message)
  if layout == 's' then
    return math.max(tonumber(listeners) or 0, tonumber(try('SPUBLISH', channel, message)) or 0)
  end
  return listeners == 0 and 0 or tonumber(listeners) or 0
end
