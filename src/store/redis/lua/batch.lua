-- Runs the commands in order; one that fails, fails alone.
--
-- The reply is the echo, the number below the first command's fencing number, and then a position
-- and a result for each command whose result is not its usual one. A negative position carries an
-- error.

local operations = {
  a = acquire, A = acquire_or_stand, s = stand, n = renew, x = release, d = downgrade, j = join,
  c = claim, r = record, f = fence, i = inspect, b = force_release,
}
local extra_values = { j = 1, r = 2, b = 1 }

local letters, tail = args[2], tonumber(args[5])
local extra = HEADER + 2 * #keys
local reply = { args[1], 0 }
local byte, sub, pcall = string.byte, string.sub, pcall

local function run(from, to)
  for position = from, to do
    local letter, at = sub(letters, 2 * position - 1, 2 * position - 1), HEADER + 2 * position
    local ok, result = pcall(operations[letter], keys[position], args[at - 1], args[at],
      byte(letters, 2 * position), position, args[extra + 1], args[extra + 2])
    extra = extra + (extra_values[letter] or 0)
    if result then
      reply[#reply + 1] = ok and position or -position
      reply[#reply + 1] = not ok and type(result) == 'table' and result.err or result
    end
  end
end

-- Most acquires find their key free, and one command can tell that of all of them.
local function grant_tail()
  if call('EXISTS', unpack(keys, tail)) > 0 then
    return false
  end
  draw_fence()
  for position = tail, #keys do
    local key, at = keys[position], HEADER + 2 * position
    call('HSET', key, args[at - 1], '1')
    call('PEXPIRE', key, args[at])
  end
  return true
end

run(1, tail - 1)
if tail <= #keys then
  local ok, granted = pcall(grant_tail)
  if not (ok and granted) then
    run(tail, #keys)
  end
end
reply[2] = fence_base or 0
return reply
