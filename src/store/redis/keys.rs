//! How names become keys, channels and slots. These spellings are the stored format.

use std::sync::LazyLock;

use ahash::HashMap;
use deadpool_redis::redis::cluster_routing::Slot;

use crate::error::ConnectError;
use crate::name::{LockName, RESERVED};

/// Redisson's channel for plain locks, and its channel for read/write locks.
pub(crate) const CHANNELS: [&str; 2] = ["redisson_lock__channel:", "redisson_rwlock:"];

/// The crate's own channel, for what happens in a name's line and for broadcasts.
/// The ACL for Redisson's covers it.
pub(crate) const LINE_CHANNEL: &str = "redisson_lock__channel:%%";

/// The three sorted sets of a name's line. `lua/line.lua` takes them in this order.
pub(crate) const LINE_SETS: [&str; 3] = ["due:", "line:", "readers:"];

const SLOT_COUNT: usize = 16384;

/// For each slot, the smallest number whose digits hash to it.
static TAGS: LazyLock<HashMap<Slot, u32>> = LazyLock::new(|| {
    let mut tags = HashMap::default();
    for tag in 0.. {
        tags.entry(Slot::for_key(itoa::Buffer::new().format(tag)))
            .or_insert(tag);
        if tags.len() == SLOT_COUNT {
            break;
        }
    }
    tags
});

/// Whether Redis hashes only a part of this key, in braces, to find its slot.
fn has_hash_tag(key: &str) -> bool {
    matches!(
        key.split_once('{').and_then(|(_, rest)| rest.find('}')),
        Some(1..)
    )
}

pub(crate) struct Keys {
    pub(crate) prefix: String,
}

impl Keys {
    pub(crate) fn new(prefix: &str) -> Result<Self, ConnectError> {
        // Half a hash tag would keep the crate's own keys out of their locks' slots.
        if prefix.contains('{') && !has_hash_tag(prefix) {
            return Err(ConnectError::lasting(
                "a `{` in the prefix must open a whole hash tag, as in {app}:lock:",
            ));
        }
        Ok(Self {
            prefix: prefix.to_owned(),
        })
    }

    pub(crate) fn write_key(&self, name: &LockName, out: &mut String) {
        out.push_str(&self.prefix);
        out.push_str(name.as_str());
    }

    pub(crate) fn key(&self, name: &LockName) -> String {
        [&self.prefix, name.as_str()].concat()
    }

    /// Appends the key as Redisson puts it in channels: in braces, unless it has one.
    fn write_tagged(&self, name: &LockName, out: &mut String) {
        if self.prefix.contains('{') || name.as_str().contains('{') {
            return self.write_key(name, out);
        }
        out.push('{');
        self.write_key(name, out);
        out.push('}');
    }

    /// Appends the channel of a plain lock.
    pub(crate) fn write_channel(&self, name: &LockName, out: &mut String) {
        out.push_str(CHANNELS[0]);
        self.write_tagged(name, out);
    }

    pub(crate) fn line_channel(&self, name: &LockName) -> String {
        LINE_CHANNEL.to_owned() + &self.tagged(name)
    }

    pub(crate) fn tagged(&self, name: &LockName) -> String {
        let mut tagged = String::new();
        self.write_tagged(name, &mut tagged);
        tagged
    }

    /// Appends the key whose TTL is the lease of one of a reader's holds. `slot` is the lock's, on a
    /// server that has slots.
    pub(crate) fn write_marker(
        &self,
        name: &LockName,
        slot: Option<Slot>,
        (reader, hold): (&str, u32),
        out: &mut String,
    ) {
        let key = slot.map(|_| self.key(name));
        match key {
            // Redisson's spelling would fall in another slot.
            Some(key) if key.contains(['{', '}']) && !has_hash_tag(&key) => {
                out.extend([self.own(slot), key]);
            }
            _ => self.write_tagged(name, out),
        }
        out.extend([
            ":",
            reader,
            ":rwlock_timeout:",
            itoa::Buffer::new().format(hold),
        ]);
    }

    pub(crate) fn slot(&self, name: &LockName) -> Slot {
        Slot::for_key(self.key(name))
    }

    /// The slot of every key, if the prefix has a hash tag.
    pub(crate) fn only_slot(&self) -> Option<Slot> {
        has_hash_tag(&self.prefix).then(|| Slot::for_key(&self.prefix))
    }

    /// What the crate's own keys start with; in `slot`, if given.
    pub(crate) fn own(&self, slot: Option<Slot>) -> String {
        self.key(&reserved("", slot))
    }
}

/// A name of the crate's own; in `slot`, if given.
pub(crate) fn reserved(word: &str, slot: Option<Slot>) -> LockName {
    match slot.and_then(|slot| TAGS.get(&slot)) {
        Some(tag) => format!("{RESERVED}{{{tag}}}{word}").into(),
        None => format!("{RESERVED}{word}").into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn own_keys_and_markers_share_the_slot_of_their_lock() {
        for prefix in ["", "lock:", "{app}:", "a}"] {
            let keys = Keys::new(prefix).unwrap();
            for name in ["a", "a{b", "a{}b", "a}b", "{a}", "x:{7}:y"] {
                let slot = keys.slot(&name.into());
                assert_eq!(
                    Slot::for_key(keys.own(Some(slot)) + name),
                    slot,
                    "{prefix}{name}"
                );
                let mut marker = String::new();
                keys.write_marker(&name.into(), Some(slot), ("id:1", 1), &mut marker);
                assert_eq!(Slot::for_key(&marker), slot, "{marker}");
            }
        }
        assert!(Keys::new("{").is_err());
        assert!(Keys::new("{}:").is_err());
    }

    #[test]
    fn a_marker_is_spelled_as_in_redisson() {
        for (name, expected) in [
            ("doc", "{lock:doc}:id:1:rwlock_timeout:2"),
            ("doc:{7}", "lock:doc:{7}:id:1:rwlock_timeout:2"),
        ] {
            let mut marker = String::new();
            Keys::new("lock:")
                .unwrap()
                .write_marker(&name.into(), None, ("id:1", 2), &mut marker);
            assert_eq!(marker, expected);
        }
    }
}
