-- Acquiring a lock.
--
-- An acquire returns nothing for a grant, or how many milliseconds to wait. A refusal that has more to say
-- is a list: that wait, the asker's place or 0, and some readers that are in the way.

local function Acquiring()
  -- How long a reader that Java's writer holds back waits before it asks again, and at most.
  local HELD_BACK_MS, LONGEST_HELD_BACK_MS = 50, 2000

  -- For a lock that would admit the asker: how long the line has it wait, if at all.
  local function wait_for_line(key, member, kind, is_free, joins)
    local due, _, readers = line_keys(kind)
    local window = is_free and joins and use(Outsiders).window_left(due)
    if window then
      return window
    end
    local head, writer = use(Line).heads(kind, member)
    if not head or head.member == member then
      return nil
    elseif kind == READ then
      local place = writer and tonumber(call('ZSCORE', readers, member))
      if not writer or (place and place < writer.number) then
        return nil
      end
    end
    -- Whoever finds the lock free passes it on, if its last holder has not.
    if is_free and head == writer then
      use(Line).offer(key, kind, head)
      use(Outsiders).expire_windows(kind)
    end
    return use(Line).millis_until(head.lapses)
  end

  -- New readers stay out while Java's writer waits, but not for as long as Java's own readers might
  -- keep that writer out.
  local function is_held_back(key, member, line_use)
    if not use(Outsiders).java_writer_waits(key) then
      return false
    end
    local arrived = line_use == JOIN and tonumber(call('ZSCORE', select(3, line_keys(READ)), member))
    return not arrived or now() - arrived < LONGEST_HELD_BACK_MS * 1000
  end

  local function try_acquire(key, field, ttl, kind, line_use)
    local left, mode = state(key)
    if left and use(Lock).holds(key, field, kind, 1) then
      draw_fence()
      use(Lock).prolong(key, field, ttl, kind)
      return
    elseif left and mode ~= 'read' then
      return left
    elseif left and kind ~= READ then
      return use(Readers).name_readers(key, left, READERS_SAMPLE)
    end
    -- A plain lock whose slot is moving may have come without the line's keys.
    local looks = line_use ~= SKIP and (kind ~= PLAIN or has_companions())
    local has_line = looks and call('EXISTS', (line_keys(kind))) == 1
    local member = line_use ~= SKIP and member_of(field, ttl, kind)
    local wait = has_line and wait_for_line(key, member, kind, not left, line_use == JOIN)
    if wait then
      return wait
    elseif left then
      -- It refuses a hash that only looks like a lock.
      use(Readers).name_readers(key, left, 2)
      if is_held_back(key, member, line_use) then
        return HELD_BACK_MS
      end
    end
    draw_fence()
    use(Lock).enter(key, field, ttl, kind)
    if left then
      extend(key, ttl)
    else
      call('PEXPIRE', key, ttl)
    end
    if has_line then
      use(Line).leave_line(member, kind)
      use(Outsiders).expire_windows(kind)
    end
  end

  local function acquire(key, field, ttl, kind, position, line_use)
    local refusal = try_acquire(key, field, ttl, kind, line_use)
    if refusal and line_use == JOIN and has_companions() then
      refusal = type(refusal) == 'table' and refusal or { refusal }
      refusal[2] = use(Line).stand(member_of(field, ttl, kind), kind, position)
    end
    return refusal
  end

  return { try_acquire = try_acquire, acquire = acquire }
end
