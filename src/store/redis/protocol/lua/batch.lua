-- Runs the commands in order; one that fails, fails alone.
--
-- The reply is the number below the first command's fencing number, and then a position and a
-- result for each command whose result is not its usual one. A negative position carries an error.

local letters = args[1]
-- The position in ARGV of the last extra value that has been used.
local extra = HEADER + 2 * commands
local reply = { 0 }
local byte, pcall = string.byte, pcall
local ZERO = byte('0')

local function next_extra()
  extra = extra + 1
  return args[extra]
end

-- Drops the dead among some readers, and then acquires. Its extra values are how it uses the line,
-- how many readers there are, and then each reader with its count of holds.
local function acquire_after_readers(key, field, ttl, kind, position)
  local line_use = tonumber(next_extra())
  local count = tonumber(next_extra())
  local at = extra + 1
  extra = extra + 2 * count
  local alive_for = use(Readers).drop_dead_readers(key, at, count)
  local refusal = use(Acquiring).acquire(key, field, ttl, kind, position, line_use)
  if alive_for and type(refusal) == 'table' then
    return { alive_for, refusal[2] }
  end
  return refusal
end

-- The letters are those of `operation_letter` in script.rs.
local function perform(letter, key, field, value, kind, position)
  if kind == PERMIT then return use(Permits).perform_on_permit(letter, key, field, value, position)
  elseif letter == 'a' then return use(Acquiring).acquire(key, field, value, kind, position, SKIP)
  elseif letter == 'l' then return use(Acquiring).acquire(key, field, value, kind, position, RESPECT)
  elseif letter == 'L' then return use(Acquiring).acquire(key, field, value, kind, position, JOIN)
  elseif letter == 'x' then return use(Releasing).release_and_announce(key, field, value, kind)
  elseif letter == 'p' then return use(Releasing).release_and_pass_on(key, field, value, kind, false)
  elseif letter == 'P' then return use(Releasing).release_and_pass_on(key, field, value, kind, true)
  elseif letter == 'q' then return use(Releasing).release_quietly(key, field, value, kind)
  elseif letter == 'n' then return use(Lock).renew(key, field, value, kind)
  elseif letter == 'N' then return use(Lock).restore(key, field, value, kind)
  elseif letter == 'c' then return use(Records).claim(key, field, value)
  elseif letter == 'r' then return use(Records).record(key, field, value, next_extra())
  elseif letter == 'F' then return use(Records).forget(key)
  elseif letter == 'e' then return acquire_after_readers(key, field, value, kind, position)
  elseif letter == 'd' then return use(Releasing).downgrade(key, field)
  elseif letter == 'j' then return use(Lock).join(key, field, value, kind, next_extra())
  elseif letter == 'f' then return fence(key, value)
  elseif letter == 'm' then return use(Marks).read_mark(key)
  elseif letter == 'M' then return use(Marks).raise_mark(key, value, next_extra())
  elseif letter == 'i' then return use(Admin).inspect(key, value)
  elseif letter == 'b' then return use(Admin).force_release(key, value, next_extra(), next_extra())
  end
  error('ERR no such operation', 0)
end

local function run(from, to)
  for position = from, to do
    local letter, at = 3 * position, HEADER + 2 * position
    local kind, companions = byte(letters, letter - 1, letter)
    companions_start, companions_end = companions_end, companions_end + companions - ZERO
    local ok, result = pcall(perform, string.sub(letters, letter - 2, letter - 2),
      keys[position], args[at - 1], args[at], kind, position)
    if result then
      reply[#reply + 1] = ok and position or -position
      reply[#reply + 1] = not ok and type(result) == 'table' and result.err or result
    end
  end
end

run(1, tail - 1)
-- With tail == 1, tail.lua has already tried and failed.
if tail <= commands and (tail == 1 or not pcall(grant_tail)) then
  run(tail, commands)
end
reply[1] = fence_base or 0
return reply
