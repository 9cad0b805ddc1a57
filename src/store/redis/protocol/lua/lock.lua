-- The lock: Redisson's hash, with one field for each lease.
--
-- A reader's marker is the first companion of its command.

local function Lock()
  -- Returns whether the field holds the lock, and whether it does so as a reader. `marker` is the
  -- position of its marker among the companions.
  local function holds(key, field, kind, marker)
    if kind ~= READ and kind ~= WRITE then
      return call('HEXISTS', key, field) == 1
    elseif call('HEXISTS', key, field .. ':write') == 1 then
      return true
    elseif call('HEXISTS', key, field) == 0 then
      return false
    end
    -- A reader, or a writer that has become one.
    return call('EXISTS', companion(marker)) == 1, true
  end

  local function enter(key, field, ttl, kind)
    if kind == READ then
      call('SET', companion(1), '1', 'PX', ttl)
      call('HSET', key, 'mode', 'read', field, '1')
    elseif kind == WRITE then
      call('HSET', key, 'mode', 'write', field .. ':write', '1')
    else
      call('HSET', key, field, '1')
    end
  end

  -- Returns whether the field holds the lock.
  local function prolong(key, field, ttl, kind)
    local held, reading = holds(key, field, kind, 1)
    if held then
      if reading then
        extend(companion(1), ttl)
      end
      extend(key, ttl)
    end
    return held
  end

  local function renew(key, field, ttl, kind)
    if not prolong(key, field, ttl, kind) then
      return NOT_HELD
    end
  end

  -- A pass is a holder whose number is 0.
  local function is_pass(field)
    return string.find(field, ':0$') or string.find(field, ':0:write$')
  end

  -- A hold that has issued a pass has several fields, which are restored one by one.
  local function involves_pass(key, field)
    local entries = some_fields(key, READERS_SAMPLE)
    for at = 1, #entries, 2 do
      if is_pass(entries[at]) then
        return true
      end
    end
    return is_pass(field)
  end

  -- A renewal on a newly promoted master, which may lack the lease. Nobody is granted a lock there
  -- until every such lease has run out, so a holder that still has its lease may put it back.
  local function restore(key, field, ttl, kind)
    if prolong(key, field, ttl, kind) then
      return
    end
    local left, mode = state(key)
    local same_kind = (mode or 'plain') == (kind == READ and 'read' or kind == WRITE and 'write' or 'plain')
    if left and not (same_kind and (kind == READ or involves_pass(key, field))) then
      if call('HEXISTS', key, 'record') == 1 then
        return NOT_HELD
      end
      error('TRYAGAIN the new master lacks the release of an earlier holder', 0)
    end
    enter(key, field, ttl, kind)
    extend(key, ttl)
    return RESTORED
  end

  local function join(key, field, ttl, kind, host)
    if kind == READ and call('HEXISTS', key, host .. ':write') == 1 then
      error('TRYAGAIN the downgrade has yet to arrive', 0)
    end
    if not holds(key, host, kind, 2) then
      return NOT_HELD
    end
    enter(key, field, ttl, kind)
    extend(key, ttl)
  end

  return {
    holds = holds,
    enter = enter,
    prolong = prolong,
    renew = renew,
    restore = restore,
    join = join,
  }
end
