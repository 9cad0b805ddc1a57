-- Readers, as Redisson stores them: a count in the hash, and for each hold a marker key whose TTL
-- is that reader's own lease.

local function marker(key, field, hold)
  local base = key
  if layout ~= '' and string.find(key, '[{}]') and not string.find(key, '^[^{]*{[^}]+}') then
    base = own .. key -- Redisson's spelling would fall in another slot.
  elseif not string.find(key, '{', 1, true) then
    base = '{' .. key .. '}'
  end
  return base .. ':' .. field .. ':rwlock_timeout:' .. (hold or 1)
end

-- Drops dead readers until it meets a live one, and returns that one's TTL. With none left, it
-- deletes the lock and returns nil.
local function live_reader(key)
  for _ = 1, 200 do
    local sample = call('HRANDFIELD', key, 2, 'WITHVALUES')
    local at = sample[1] == 'mode' and 3 or 1
    local field, holds = sample[at], tonumber(sample[at + 1])
    if not field then
      call('DEL', key)
      return nil
    elseif not (holds and is_holder(field)) then
      not_a_lock()
    end
    for hold = holds, 1, -1 do
      local ttl = call('PTTL', marker(key, field, hold))
      if ttl ~= -2 then
        return math.max(ttl, 0)
      end
    end
    call('HDEL', key, field)
  end
  return 0
end
