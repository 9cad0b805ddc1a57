//! The script, and how commands are passed to it. `lua/common.lua` describes the format.
//!
//! Some hosts let a script touch only the keys that it was given. So every key is spelled here, and
//! the script makes up none.

use std::sync::LazyLock;
use std::time::SystemTime;

use deadpool_redis::redis::cluster_routing::Slot;
use deadpool_redis::redis::{Cmd, Script};

use super::call::{Call, FollowUp, Packing};
use super::layout::Layout;
use crate::kind::Kind;
use crate::store::redis::keys::{Keys, LINE_SETS};
use crate::store::{Command, Holder, LineUse, LockInfo, Op, ReleaseMode};

const SOURCE: &str = concat!(
    include_str!("lua/common.lua"),
    include_str!("lua/fence.lua"),
    include_str!("lua/tail.lua"),
    include_str!("lua/helpers.lua"),
    include_str!("lua/channels.lua"),
    include_str!("lua/readers.lua"),
    include_str!("lua/lock.lua"),
    include_str!("lua/line.lua"),
    include_str!("lua/outsiders.lua"),
    include_str!("lua/acquire.lua"),
    include_str!("lua/release.lua"),
    include_str!("lua/permits.lua"),
    include_str!("lua/record.lua"),
    include_str!("lua/mark.lua"),
    include_str!("lua/admin.lua"),
    include_str!("lua/batch.lua"),
);

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

/// The most markers that one command looks at. Its count of companions is sent as one byte.
pub(super) const MAX_MARKERS: u32 = 200;
const _: () = assert!(b'0' as usize + MAX_MARKERS as usize + LINE_SETS.len() < 255);

/// What a call of the script needs besides its commands.
pub(super) struct Header<'a> {
    pub(super) keys: &'a Keys,
    pub(super) layout: Layout,
    /// The slot of all the commands, where slots matter.
    pub(super) slot: Option<Slot>,
    /// How many of the last commands are plain acquires of distinct names.
    pub(super) tail: usize,
    /// Send the source itself, because the server may not have it.
    pub(super) load: bool,
    /// A renewal puts back a lease that the server lacks.
    pub(super) restores: bool,
    /// A lock may be passed to the head of its line.
    pub(super) offers: bool,
}

/// A key that a command needs besides that of its lock.
enum Companion<'a> {
    LineSet(&'static str),
    Marker(Holder),
    /// The marker of one hold of another reader.
    OthersMarker(&'a str, u32),
}

/// Visits a command's companions, in the order in which its operation in Lua expects them.
fn each_companion<'a>(call: &'a Call, mut visit: impl FnMut(Companion<'a>)) {
    let Command {
        op, kind, holder, ..
    } = &call.command;
    if call.packing == Packing::LockKeyOnly {
        return;
    }
    match (op, kind) {
        (Op::Acquire(_) | Op::Release(_) | Op::Downgrade, Kind::Read) => {
            visit(Companion::Marker(*holder));
        }
        // A writer may have become a reader while its renewal was on its way.
        (Op::Renew, Kind::Read | Kind::Write) => visit(Companion::Marker(*holder)),
        (Op::Join(host), Kind::Read) => {
            visit(Companion::Marker(*holder));
            visit(Companion::Marker(**host));
        }
        _ => {}
    }
    if call.uses_line() {
        let sets = if kind.permit_limit().is_some() { 2 } else { 3 };
        for set in &LINE_SETS[..sets] {
            visit(Companion::LineSet(set));
        }
    }
    for (reader, holds) in readers_to_check(call) {
        for hold in 1..=*holds {
            visit(Companion::OthersMarker(reader, hold));
        }
    }
}

/// The readers whose markers an acquire is to look at first.
fn readers_to_check(call: &Call) -> &[(String, u32)] {
    match call.follow_up.as_deref() {
        Some(FollowUp::Readers(readers)) if call.packing != Packing::LockKeyOnly => readers,
        _ => &[],
    }
}

/// Builds a command from arguments that are put together in one reused buffer.
struct Encoder {
    cmd: Cmd,
    text: String,
}

impl Encoder {
    fn put(&mut self, write: impl FnOnce(&mut String)) {
        self.text.clear();
        write(&mut self.text);
        self.cmd.arg(self.text.as_bytes());
    }
}

pub(super) fn encode(header: &Header<'_>, calls: &[Call]) -> Cmd {
    let has_counter = calls.iter().any(|call| {
        (call.is_acquire() || call.uses_line()) && call.packing != Packing::LockKeyOnly
    });
    let mut key_count = calls.len() + usize::from(has_counter);
    let mut letters = Vec::with_capacity(3 * calls.len());
    for call in calls {
        let mut companions: u8 = 0;
        each_companion(call, |_| companions += 1);
        key_count += usize::from(companions);
        letters.extend([
            operation_letter(call, header.restores),
            kind_letter(call.command.kind),
            b'0' + companions,
        ]);
    }

    let bytes: usize = calls
        .iter()
        .map(|call| call.command.name.as_str().len() + 96)
        .sum();
    let mut out = Encoder {
        cmd: Cmd::with_capacity(8 + key_count + 2 * calls.len(), 128 + bytes),
        text: String::with_capacity(128),
    };
    if header.load {
        out.cmd.arg("EVAL").arg(SOURCE);
    } else {
        out.cmd.arg("EVALSHA").arg(SCRIPT.get_hash());
    }
    out.cmd.arg(key_count);
    put_keys(&mut out, header, calls, has_counter);

    let clock = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_micros() as u64;
    out.cmd
        .arg(&letters[..])
        .arg(u8::from(has_counter))
        .arg(calls.len() - header.tail + 1)
        .arg(clock)
        .arg(flags(header));
    for call in calls {
        put_field_and_value(&mut out, &call.command);
    }
    for call in calls {
        put_extras(&mut out, header.keys, call);
    }
    out.cmd
}

fn put_keys(out: &mut Encoder, header: &Header<'_>, calls: &[Call], has_counter: bool) {
    let (keys, slot) = (header.keys, header.slot);
    let own = keys.own(slot);
    let counter = |text: &mut String| text.extend([&own, "fence"]);
    for Call { command, .. } in calls {
        match command.op {
            Op::Fence { .. } => out.put(counter),
            Op::ReadMark | Op::RaiseMark(_) => out.put(|text| {
                text.extend([&own, "tick:"]);
                keys.write_key(&command.name, text);
            }),
            _ => out.put(|text| keys.write_key(&command.name, text)),
        }
    }
    if has_counter {
        out.put(counter);
    }
    for call in calls {
        let name = &call.command.name;
        each_companion(call, |companion| {
            out.put(|text| match companion {
                Companion::LineSet(set) => {
                    text.extend([&own, set]);
                    keys.write_key(name, text);
                }
                Companion::Marker(holder) => {
                    keys.write_marker(name, slot, (&holder.to_string(), 1), text);
                }
                Companion::OthersMarker(reader, hold) => {
                    keys.write_marker(name, slot, (reader, hold), text);
                }
            });
        });
    }
}

fn flags(header: &Header<'_>) -> &'static str {
    let flags = match header.layout {
        Layout::Whole => "o",
        Layout::Proxy
        | Layout::Cluster {
            sharded_pubsub: false,
        } => "oc",
        Layout::Cluster {
            sharded_pubsub: true,
        } => "ocs",
    };
    if header.offers { flags } else { &flags[1..] }
}

fn put_field_and_value(out: &mut Encoder, command: &Command) {
    out.put(|text| command.holder.write(text));
    if let Kind::Permits(limit) = command.kind
        && !matches!(command.op, Op::Inspect)
    {
        return out.put(|text| {
            text.push_str(itoa::Buffer::new().format(command.ttl.as_millis() as u64));
            text.extend(["/", itoa::Buffer::new().format(limit)]);
        });
    }
    out.cmd.arg(match command.op {
        Op::Fence { floor } => floor,
        Op::Inspect | Op::Break(_) => LockInfo::MAX_HOLDERS as u64,
        _ => command.ttl.as_millis() as u64,
    });
}

fn put_extras(out: &mut Encoder, keys: &Keys, call: &Call) {
    let readers = readers_to_check(call);
    match &call.command.op {
        Op::Join(host) => out.put(|text| host.write(text)),
        Op::Break(channel) => {
            let name = serde_json::Value::from(call.command.name.as_str());
            out.cmd.arg(keys.line_channel(channel));
            out.cmd
                .arg(format!(r#"{{"forced_release":{{"name":{name},"holders":"#));
        }
        Op::RaiseMark(mark) => _ = out.cmd.arg(mark),
        Op::Record(record) => _ = out.cmd.arg(&record[..]),
        Op::Acquire(line_use) if !readers.is_empty() => {
            // As `lua/acquire.lua` numbers them.
            out.cmd.arg(match line_use {
                LineUse::Skip => 1,
                LineUse::Respect => 2,
                LineUse::Join => 3,
            });
            out.cmd.arg(readers.len());
            for (reader, holds) in readers {
                out.cmd.arg(reader).arg(holds);
            }
        }
        _ => {}
    }
}

/// `perform` in `lua/batch.lua` reads these.
fn operation_letter(call: &Call, restores: bool) -> u8 {
    match call.command.op {
        Op::Acquire(_) if !readers_to_check(call).is_empty() => b'e',
        Op::Acquire(LineUse::Skip) => b'a',
        Op::Acquire(LineUse::Respect) => b'l',
        Op::Acquire(LineUse::Join) => b'L',
        Op::Claim => b'c',
        // It is sent as a bare command, and the script would refuse this letter.
        Op::Fetch { .. } => b'-',
        Op::Renew if restores => b'N',
        Op::Renew => b'n',
        Op::Release(ReleaseMode::Quiet) => b'q',
        Op::Release(ReleaseMode::Announce) => b'x',
        Op::Release(ReleaseMode::PassOn { is_wanted: false }) => b'p',
        Op::Release(ReleaseMode::PassOn { is_wanted: true }) => b'P',
        Op::Downgrade => b'd',
        Op::Join(_) => b'j',
        Op::Record(_) => b'r',
        Op::Forget => b'F',
        Op::Fence { .. } => b'f',
        Op::ReadMark => b'm',
        Op::RaiseMark(_) => b'M',
        Op::Inspect => b'i',
        Op::Break(_) => b'b',
    }
}

fn kind_letter(kind: Kind) -> u8 {
    match kind {
        Kind::Plain => b'p',
        Kind::Fair => b'f',
        Kind::Read => b'r',
        Kind::Write => b'w',
        Kind::Permits(_) => b's',
    }
}
