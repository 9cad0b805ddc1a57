//! What `lua/permits.lua` does.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::line::Line;
use crate::kind::Kind;
use crate::store::command::{Answer, Busy, Command, Holder, LineUse, Op, Place};
use crate::store::listing::LockInfo;
use crate::store::signal::{Offer, Signal, Signals};

/// One name's holders, each with the end of its lease, and its line.
#[derive(Default)]
pub(super) struct Permits {
    holders: BTreeMap<Holder, Instant>,
    line: Line,
}

/// One command as it runs.
pub(super) struct Step<'a> {
    pub(super) permits: &'a mut Permits,
    pub(super) counter: &'a mut u64,
    pub(super) signals: &'a mut Signals,
    pub(super) command: &'a Command,
    pub(super) now: Instant,
}

impl Permits {
    pub(super) fn is_empty(&self) -> bool {
        self.holders.is_empty() && self.line.is_empty()
    }

    #[cfg(test)]
    pub(super) fn is_in_use(&mut self, now: Instant) -> bool {
        self.holders.values().any(|end| now < *end) || self.line.head(None, now).is_some()
    }

    /// How long it takes at most until there is room for a request of this kind, or `None` if there is.
    fn time_to_room(&mut self, kind: Kind, now: Instant) -> Option<Duration> {
        let limit = kind.permit_limit()? as usize;
        if self.holders.len() >= limit {
            self.holders.retain(|_, end| now < *end);
        }
        let first_end = self
            .holders
            .values()
            .min()
            .filter(|_| self.holders.len() >= limit);
        first_end.map(|end| *end - now)
    }
}

impl Step<'_> {
    pub(super) fn answer(&mut self) -> Answer {
        match self.command.op {
            Op::Acquire(line_use) => self.acquire(line_use),
            Op::Renew if self.is_held() => {
                self.extend();
                Answer::Extended(None)
            }
            Op::Release(_) => self.release(),
            Op::Inspect => self.inspect(),
            _ => Answer::NotHeld,
        }
    }

    fn inspect(&self) -> Answer {
        let alive = || {
            self.permits
                .holders
                .iter()
                .filter(|(_, end)| self.now < **end)
        };
        let Some(last_end) = alive().map(|(_, end)| *end).max() else {
            return Answer::NotHeld;
        };
        Answer::Held(Box::new(LockInfo {
            name: self.command.name.clone(),
            kind: self.command.kind,
            holders: alive()
                .take(LockInfo::MAX_HOLDERS)
                .map(|(holder, _)| holder.to_string())
                .collect(),
            ttl: last_end - self.now,
        }))
    }

    fn is_held(&self) -> bool {
        let end = self.permits.holders.get(&self.command.holder);
        end.is_some_and(|end| self.now < *end)
    }

    fn extend(&mut self) {
        let end = self
            .permits
            .holders
            .entry(self.command.holder)
            .or_insert(self.now);
        *end = (self.now + self.command.ttl).max(*end);
    }

    fn next_number(&mut self) -> u64 {
        *self.counter += 1;
        *self.counter
    }

    fn acquire(&mut self, line_use: LineUse) -> Answer {
        let Some(retry_after) = self.obstacle() else {
            self.extend();
            let number = self.next_number();
            if self.permits.line.leave(self.command.holder) {
                self.serve_line(None, None);
            }
            return Answer::Granted(number, None);
        };
        let mut place = None;
        if line_use == LineUse::Join {
            let next = self.next_number();
            place = Some(Place {
                number: self.permits.line.stand(self.command, next, self.now),
                provisional: None,
            });
        }
        Answer::Busy(Busy { retry_after, place })
    }

    /// How long the asker should wait, or `None` if it may enter.
    fn obstacle(&mut self) -> Option<Duration> {
        let (Command { holder, kind, .. }, now) = (self.command, self.now);
        if self.is_held() {
            return None;
        }
        if let Some(wait) = self.permits.time_to_room(*kind, now) {
            return Some(wait);
        }
        self.serve_line(Some(*holder), None);
        match self.permits.line.head(Some(*holder), now) {
            Some(head) if head.holder != *holder => Some(head.due - now),
            _ => self.permits.time_to_room(*kind, now),
        }
    }

    /// Offers permits to the waiters ahead of `asker` for as long as there is room. After a release of
    /// the kind `freed`, it stops at the first waiter with that same limit.
    fn serve_line(&mut self, asker: Option<Holder>, freed: Option<Kind>) {
        while let Some(head) = self.permits.line.head(asker, self.now)
            && Some(head.holder) != asker
            && self.permits.time_to_room(head.kind, self.now).is_none()
        {
            self.permits.line.leave(head.holder);
            let end = head.due.min(self.now + head.ttl);
            self.permits.holders.insert(head.holder, end);
            let offer = Offer {
                holder: head.holder,
                place: head.number,
                grant: self.next_number(),
            };
            self.signals.push(Signal::Offered(offer));
            if Some(head.kind) == freed {
                break;
            }
        }
    }

    fn release(&mut self) -> Answer {
        let holder = self.command.holder;
        let was_held = self.permits.holders.remove(&holder).is_some();
        if was_held || self.permits.line.leave(holder) {
            self.serve_line(None, was_held.then_some(self.command.kind));
        }
        if was_held {
            Answer::Released { listeners: 0 }
        } else {
            Answer::NotHeld
        }
    }
}
