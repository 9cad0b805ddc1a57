-- Fencing: one counter for the server or the slot, floored by the clock.

local top = 0

-- Reserves a number for each command of this call, and returns the one below the first.
local function reserve(counter, floor)
  local base = math.max(now(), floor)
  local last = tonumber(call('SET', counter, integer(base + #keys), 'GET'))
  if last and last > base then
    base = last
    call('SET', counter, integer(base + #keys))
  end
  top = base + #keys
  return base
end

local fence_base
-- Comes before a grant's first write, so that a failure leaves nothing. Zero tells the caller to
-- ask the counter itself, wherever the moving slot has it now.
local function draw_fence()
  if not fence_base then
    fence_base = moving() and 0 or reserve(own .. 'fence', 0)
  end
end

local function fence(counter, _, floor)
  if top <= tonumber(floor) then
    reserve(counter, tonumber(floor))
  end
  return top
end
