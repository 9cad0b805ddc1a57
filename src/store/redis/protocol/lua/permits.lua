-- Permits: a sorted set of holders, each scored by the time at which its lease ends.
--
-- A command's value is `<lease>/<limit>`, so the limit is never stored and may differ from caller to
-- caller. Waiters stand in a line as those of a lock do, each with its own limit.

local function Permits()
  -- One command offers no more permits than this.
  local MAX_OFFERS = 200

  local function lease_and_limit(value)
    local ttl, limit = string.match(value, '(%d+)/(%d+)$')
    return tonumber(ttl), limit
  end

  local function lease_end(key, field)
    return tonumber(call('ZSCORE', key, field)) or 0
  end

  -- A key's TTL must cover its longest lease. This has the TTLs that the running call has seen. An entry is
  -- dropped when a holder is, since that may have deleted the key.
  local lasts_for = {}

  -- `known_end` is the end of the lease that the holder has, if the caller has looked. No lease is shortened.
  local function give_permit(key, field, ttl, known_end)
    local ends = now() + ttl * 1000
    if known_end or call('ZADD', key, 'NX', integer(ends), field) == 0 then
      call('ZADD', key, integer(math.max(ends, known_end or lease_end(key, field))), field)
    end
    local left = lasts_for[key] or call('PTTL', key)
    if left < ttl then
      call('PEXPIRE', key, integer(ttl))
    end
    lasts_for[key] = math.max(left, ttl)
  end

  local function drop_permit(key, field)
    lasts_for[key] = nil
    return call('ZREM', key, field) == 1
  end

  -- Returns how many milliseconds it takes at most until fewer than `limit` leases are left, or nothing
  -- if that is so now. It drops a dead holder whose place is about to be taken, so the set never grows.
  local function time_to_room(key, limit)
    local entry = call('ZRANGE', key, '-' .. limit, '-' .. limit, 'WITHSCORES')
    if entry[1] then
      local ends = tonumber(entry[2])
      if ends > now() then
        return use(Line).millis_until(ends)
      end
      drop_permit(key, entry[1])
    end
  end

  -- Offers permits to the waiters ahead of `asker` for as long as there is room. Returns the head of the
  -- line that is left, and how many processes listen. After a release under the limit `freed`, it stops at
  -- the first waiter with that same limit. One with a greater limit behind it finds room when it next asks.
  local function serve_line(key, asker, freed)
    local due, line = line_keys(PERMIT)
    local listeners = 0
    for _ = 1, MAX_OFFERS do
      local head = use(Line).first_alive(due, line, asker)
      if not head or head.member == asker then
        return head, listeners
      end
      local ttl, limit = lease_and_limit(head.member)
      local life = math.min(use(Line).millis_until(head.lapses), ttl)
      if life == 0 or not has_flag('o') or time_to_room(key, limit) then
        return head, listeners
      end
      local field, grant = string.match(head.member, '^(.*):'), reserve(counter, top) + 1
      give_permit(key, field, life)
      use(Line).leave_line(head.member, PERMIT)
      listeners = use(Channels).tell_heir(key, field, head.number, grant)
      if limit == freed then
        return nil, listeners
      end
    end
    return use(Line).first_alive(due, line, asker), listeners
  end

  -- Returns as `acquire` does.
  local function acquire_permit(key, field, value, position, joins)
    local ttl, limit = lease_and_limit(value)
    if call('EXISTS', key, (line_keys(PERMIT))) == 0 then
      draw_fence()
      call('ZADD', key, integer(now() + ttl * 1000), field)
      call('PEXPIRE', key, integer(ttl))
      return
    elseif lease_end(key, field) > now() then
      draw_fence()
      return give_permit(key, field, ttl)
    end
    local member = member_of(field, value, PERMIT)
    local wait = time_to_room(key, limit)
    local head = not wait and serve_line(key, member)
    if head and head.member ~= member then
      wait = use(Line).millis_until(head.lapses)
    elseif not wait then
      -- Those ahead may have taken the room.
      wait = time_to_room(key, limit)
    end
    if wait then
      return joins and { wait, use(Line).stand(member, PERMIT, position) } or wait
    end
    draw_fence()
    give_permit(key, field, ttl)
    if head then
      use(Line).leave_line(member, PERMIT)
      serve_line(key)
    end
  end

  -- `restores` is as for `restore` in lock.lua.
  local function renew_permit(key, field, value, restores)
    local ends, ttl = lease_end(key, field), lease_and_limit(value)
    if ends <= now() and not restores then
      return NOT_HELD
    end
    give_permit(key, field, ttl, ends)
    return ends <= now() and RESTORED or nil
  end

  -- It also gives up a place in the line. While the slot moves, the waiters are left to ask again.
  local function release_permit(key, field, value)
    local held = drop_permit(key, field)
    if not has_companions() or not (held or use(Line).leave_line(member_of(field, value, PERMIT), PERMIT)) then
      return reply_to_release(held)
    end
    local _, listeners = serve_line(key, nil, held and string.match(value, '%d+$'))
    return reply_to_release(held, listeners)
  end

  -- Returns as `inspect` does.
  local function inspect_permits(key, most)
    local holders = call('ZRANGEBYSCORE', key, '(' .. integer(now()), '+inf', 'LIMIT', 0, most)
    return holders[1] and { call('PTTL', key), '', holders } or NOT_HELD
  end

  local function perform_on_permit(letter, key, field, value, position)
    if letter == 'a' or letter == 'l' or letter == 'L' then
      return acquire_permit(key, field, value, position, letter == 'L')
    elseif letter == 'n' or letter == 'N' then
      return renew_permit(key, field, value, letter == 'N')
    elseif letter == 'i' then
      return inspect_permits(key, value)
    end
    return release_permit(key, field, value)
  end

  return { perform_on_permit = perform_on_permit }
end
