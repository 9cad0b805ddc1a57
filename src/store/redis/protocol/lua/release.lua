-- Releasing. Each operation returns NOT_HELD, or how many processes listen if there are any.

local function Releasing()
  -- Returns whether the field held the lock, and the message for the waiters if the lock is now free.
  local function leave(key, field, kind)
    if kind ~= READ and kind ~= WRITE then
      local held = call('HDEL', key, field) == 1
      return held, held and WAKE_ONE
    end
    local wrote = call('HDEL', key, field .. ':write') == 1
    if not wrote then
      if call('HDEL', key, field) == 0 then
        return false
      end
      -- A marker that stays behind is harmless, and expires.
      if kind == READ and has_companions() then
        call('DEL', companion(1))
      end
    end
    if call('HLEN', key) == 1 then
      call('DEL', key)
      return true, wrote and WAKE_ALL or WAKE_ONE
    end
    return true
  end

  local function release_quietly(key, field, _, kind)
    return reply_to_release((leave(key, field, kind)))
  end

  local function release_and_announce(key, field, _, kind)
    local held, message = leave(key, field, kind)
    return reply_to_release(held, message and use(Channels).publish(key, kind, message))
  end

  -- Readers' markers are keys that this call was not given, so readers are told to enter by themselves.
  local function admit_readers(key, kind, writer)
    local listeners = use(Channels).tell_line(key, 'readers ' .. (writer and integer(writer.number) or ''))
    if use(Channels).publish(key, kind, WAKE_NONE) > listeners then
      use(Channels).publish(key, kind, WAKE_ALL)
    end
    return listeners
  end

  -- Lets the head of the line in, and returns how many processes listen.
  local function pass_on(key, kind, message, is_wanted)
    if call('EXISTS', (line_keys(kind))) == 0 and not is_wanted then
      -- The usual case. With nobody in the line, only an outsider can be waiting.
      if call('EXISTS', key) == 1 then
        return 0
      end
      local listeners = use(Channels).publish(key, kind, message)
      if listeners > 0 then
        use(Outsiders).open_window(key, kind)
        use(Outsiders).expire_windows(kind)
      end
      return listeners
    end
    local left, mode = state(key)
    if left and mode ~= 'read' then
      return 0
    end
    local head, writer = use(Line).heads(kind)
    local is_left_free = not left and (use(Outsiders).open_window(key, kind) or not head)
    if not head then
      use(Outsiders).expire_windows(kind)
    end
    if is_left_free then
      return use(Channels).publish(key, kind, message)
    elseif head ~= writer then
      return admit_readers(key, kind, writer)
    elseif left then
      return 0
    end
    local listeners = use(Line).offer(key, kind, head) or use(Channels).publish(key, kind, message)
    use(Outsiders).expire_windows(kind)
    return listeners
  end

  -- `is_wanted` says that others in the caller's process are about to ask for the lock.
  local function release_and_pass_on(key, field, ttl, kind, is_wanted)
    if not has_companions() then
      return release_and_announce(key, field, ttl, kind)
    end
    local held, message = leave(key, field, kind)
    if not held and use(Line).leave_line(member_of(field, ttl, kind), kind) then
      use(Outsiders).expire_windows(kind)
      message = WAKE_ONE
    end
    return reply_to_release(held, message and pass_on(key, kind, message, is_wanted and has_flag('c')))
  end

  local function downgrade(key, field)
    if call('HEXISTS', key, field .. ':write') == 0 then
      return NOT_HELD
    end
    use(Lock).enter(key, field, integer(math.max(call('PTTL', key), 1)), READ)
    call('HDEL', key, field .. ':write')
    use(Channels).publish(key, READ, WAKE_ALL)
  end

  return {
    release_quietly = release_quietly,
    release_and_announce = release_and_announce,
    release_and_pass_on = release_and_pass_on,
    downgrade = downgrade,
  }
end
