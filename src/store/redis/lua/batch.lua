-- Runs the commands in order; one that fails, fails alone.
--
-- The reply is the number below the first command's fencing number, and then a position and a
-- result for each command whose result is not its usual one. A negative position carries an error.

local letters = args[1]
local extra = HEADER + 2 * #keys
local reply = { 0 }
local byte, sub, pcall = string.byte, string.sub, pcall

-- Gives an operation the next `count` extra values after its usual arguments.
local function with_extra(count, operation)
  return function(key, field, value, kind)
    extra = extra + count
    return operation(key, field, value, kind, unpack(args, extra - count + 1, extra))
  end
end

local operations = {
  a = acquire, A = acquire_or_stand, s = stand, n = renew, x = release, d = downgrade, c = claim,
  f = fence, i = inspect, j = with_extra(1, join), r = with_extra(2, record),
  b = with_extra(1, force_release),
}

local function run(from, to)
  for position = from, to do
    local letter, at = 2 * position, HEADER + 2 * position
    local ok, result = pcall(operations[sub(letters, letter - 1, letter - 1)],
      keys[position], args[at - 1], args[at], byte(letters, letter), position)
    if result then
      reply[#reply + 1] = ok and position or -position
      reply[#reply + 1] = not ok and type(result) == 'table' and result.err or result
    end
  end
end

run(1, tail - 1)
if tail <= #keys and (tail == 1 or not pcall(grant_tail)) then
  run(tail, #keys)
end
reply[1] = fence_base or 0
return reply
