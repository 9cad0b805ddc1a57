-- These files are joined into one script, in the order given in script.rs.
--
-- KEYS has one key for each command. ARGV starts with:
--   1  a number that is echoed, to tie the reply to the call
--   2  two letters for each command: the operation and the kind of lock
--   3  what the crate's own keys start with (in the slot of KEYS, where slots matter)
--   4  the layout: "" one server, "p" a proxy with slots, "c" a cluster, "s" one with SPUBLISH
--   5  the position from which all commands are plain acquires of distinct keys
-- Then come a field and a value for each command, and last the extra values that a few take.

local keys, args, call, try = KEYS, ARGV, redis.call, redis.pcall
local own, layout = args[3], args[4]
local HEADER = 5
local PLAIN, READ, WRITE = string.byte('prw', 1, 3)
local NOT_HELD = -1

local function integer(number)
  return string.format('%.0f', number)
end

local clock
-- Microseconds, by Redis's clock.
local function now()
  if not clock then
    local time = call('TIME')
    clock = time[1] * 1000000 + time[2]
  end
  return clock
end

local in_motion
-- While a slot is half-way between two nodes, a key's companions may be on the other one. Redis
-- then refuses a command on two keys of which one is missing, which is how it shows here.
local function moving()
  if in_motion == nil then
    in_motion = (layout == 'c' or layout == 's')
      and type(try('EXISTS', own .. 'fence', own .. 'absent')) == 'table'
  end
  return in_motion
end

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
