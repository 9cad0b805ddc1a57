-- The line in which waiters stand across processes. Two sorted sets have their numbers, which are
-- their times of arrival: one for the readers, and one for the rest. A third has the time by which
-- each must show that it is alive.
--
-- A member is `<field>:<kind><lease>`, which is all that is needed to pass the lock to it. Release
-- 0.1.0 stands in the same sets with the bare field, and has to take the lock by itself.

local function Line()
  -- PLACE_LIFE in command.rs is the same.
  local PLACE_MS = 2500
  -- One command drops no more lapsed places than this.
  local MAX_DROPPED = 200

  local function millis_until(time)
    return math.max(math.ceil((time - now()) / 1000), 0)
  end

  -- Takes or keeps a place, and returns its number.
  local function stand(member, kind, position)
    local due, line, readers = line_keys(kind)
    local lane, number = kind == READ and readers or line, now() + position
    if call('ZADD', lane, 'NX', integer(number), member) == 0 then
      number = tonumber(call('ZSCORE', lane, member))
    end
    call('PEXPIRE', lane, PLACE_MS)
    call('ZADD', due, integer(now() + PLACE_MS * 1000), member)
    call('PEXPIRE', due, PLACE_MS)
    return number
  end

  -- Returns whether the member had a place.
  local function leave_line(member, kind)
    local due, line, readers = line_keys(kind)
    call('ZREM', due, member)
    return call('ZREM', kind == READ and readers or line, member) == 1
  end

  -- The first waiter of a lane, after dropping those whose places have lapsed. `asker` is alive.
  local function first_alive(due, lane, asker)
    for dropped = 1, MAX_DROPPED do
      local entry = call('ZRANGE', lane, 0, 0, 'WITHSCORES')
      local member = entry[1]
      if not member then
        return nil
      end
      local lapses = tonumber(call('ZSCORE', due, member)) or 0
      if lapses > now() or member == asker or dropped == MAX_DROPPED then
        return { member = member, number = tonumber(entry[2]), lapses = lapses }
      end
      call('ZREM', due, member)
      call('ZREM', lane, member)
    end
  end

  -- Returns the head of the line, and the first waiter who is not a reader.
  local function heads(kind, asker)
    local due, line, readers = line_keys(kind)
    local writer, reader = first_alive(due, line, asker), first_alive(due, readers, asker)
    if reader and not (writer and writer.number <= reader.number) then
      return reader, writer
    end
    return writer, writer
  end

  -- Passes a free lock to a waiter who is not a reader, until its place would have lapsed, and tells
  -- it so. Returns a count of listeners, or nothing if the lock cannot be passed to this waiter.
  local function offer(key, kind, heir)
    local field, letter, ttl = string.match(heir.member, '^(.*):(%a)(%d+)$')
    local life = field and math.min(millis_until(heir.lapses), tonumber(ttl))
    if not life or life == 0 or not has_flag('o') then
      return nil
    end
    local grant = reserve(counter, top) + 1
    use(Lock).enter(key, field, nil, string.byte(letter))
    call('PEXPIRE', key, integer(life))
    local due, line = line_keys(kind)
    call('ZREM', due, heir.member)
    call('ZREM', line, heir.member)
    return use(Channels).tell_heir(key, field, heir.number, grant)
  end

  return {
    millis_until = millis_until,
    stand = stand,
    leave_line = leave_line,
    first_alive = first_alive,
    heads = heads,
    offer = offer,
  }
end
