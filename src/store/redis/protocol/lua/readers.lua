-- Readers, as Redisson stores them: a count in the hash, and for each hold a marker key whose TTL
-- is that reader's own lease.
--
-- A reader whose markers are gone is dead. The script cannot look at a marker that it was not
-- given, so it first names some readers, and the caller comes back with their markers.

local function Readers()
  -- Returns a refusal: the lock's TTL, no place, and up to `count` readers, each with its count of holds.
  local function name_readers(key, ttl, count)
    local named, entries = { ttl, 0 }, some_fields(key, count)
    for at = 1, math.min(#entries, 2 * count), 2 do
      local field, holds = entries[at], tonumber(entries[at + 1])
      if field ~= 'mode' then
        if not (holds and is_holder(field)) then
          not_a_lock()
        end
        named[#named + 1] = field
        named[#named + 1] = holds
      end
    end
    return named
  end

  -- Drops the dead among the readers in ARGV from `at` on, until it meets a live one, and returns
  -- that one's TTL. Their markers are the last of the companions.
  local function drop_dead_readers(key, at, count)
    if call('HGET', key, 'mode') ~= 'read' then
      return nil
    end
    local skip = companions_end - companions_start
    for index = 0, count - 1 do
      skip = skip - tonumber(args[at + 2 * index + 1])
    end
    for index = 0, count - 1 do
      local field, holds = args[at + 2 * index], args[at + 2 * index + 1]
      -- A reader whose count has changed may have markers that are not among those given.
      if call('HGET', key, field) == holds then
        for hold = tonumber(holds), 1, -1 do
          local ttl = call('PTTL', companion(skip + hold))
          if ttl ~= -2 then
            return math.max(ttl, 0)
          end
        end
        call('HDEL', key, field)
      end
      skip = skip + tonumber(holds)
    end
    if call('HLEN', key) == 1 then
      call('DEL', key)
    end
    return nil
  end

  return { name_readers = name_readers, drop_dead_readers = drop_dead_readers }
end
