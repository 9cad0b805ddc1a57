-- These files are joined into one script, in the order given in script.rs.
--
-- KEYS has one key for each command. ARGV starts with:
--   1  two letters for each command: the operation and the kind of lock
--   2  what the crate's own keys start with (in the slot of KEYS, where slots matter)
--   3  the layout: "" one server, "p" a proxy with slots, "c" a cluster, "s" one with SPUBLISH
--   4  the position from which all commands are plain acquires of distinct keys
-- Then come a field and a value for each command, and last the extra values that a few take.

local keys, args, call, try = KEYS, ARGV, redis.call, redis.pcall
local own, layout = args[2], args[3]
local HEADER = 4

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
