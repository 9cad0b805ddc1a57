//! The script's reply. `lua/batch.lua` describes the format.

use std::time::Duration;

use deadpool_redis::redis::{self, Value};

use super::call::{Call, FollowUp};
use super::script::MAX_MARKERS;
use crate::error::Cause;
use crate::kind::Kind;
use crate::store::{Answer, Busy, Command, Failure, LockInfo, Op, Outcome, Place};

/// An acquire that has been sent this often stops looking for dead readers, and is refused.
const MAX_READER_ROUNDS: u8 = 4;

/// What the script made of one call.
pub(crate) enum Step {
    Done(Outcome),
    /// The call must be sent again.
    Again(FollowUp),
}

/// The reply, read one call at a time.
pub(crate) struct Results {
    /// Zero if the script was not given the counter.
    fence_base: u64,
    position: i64,
    unusual: std::iter::Peekable<std::vec::IntoIter<Value>>,
}

impl Results {
    pub(crate) fn new(reply: Value) -> Option<Self> {
        let mut values = reply.into_sequence().ok()?.into_iter().peekable();
        let fence_base = redis::from_redis_value(values.next()?).ok()?;
        Some(Self {
            fence_base,
            position: 0,
            unusual: values,
        })
    }

    pub(crate) fn next(&mut self, call: &Call) -> Step {
        self.position += 1;
        let position = self.position;
        let mark = self
            .unusual
            .next_if(|mark| matches!(mark, Value::Int(at) if at.abs() == position));
        let Some(mark) = mark else {
            return self.usual(&call.command.op);
        };
        let result = self.unusual.next().unwrap_or_default();
        if mark == Value::Int(-position) {
            return Step::Done(failure(&call.command.op, result));
        }
        self.unusual(call, result)
            .unwrap_or_else(|| Step::Done(Err(Failure::unexpected())))
    }

    fn usual(&self, op: &Op) -> Step {
        Step::Done(Ok(match op {
            Op::Acquire(_) | Op::Claim if self.fence_base == 0 => {
                return Step::Again(FollowUp::Token(None));
            }
            Op::Acquire(_) | Op::Claim => {
                Answer::Granted(self.fence_base + self.position as u64, None)
            }
            Op::Renew | Op::Join(_) => Answer::Extended(None),
            Op::Release(_) => Answer::Released { listeners: 0 },
            _ => Answer::Done,
        }))
    }

    fn unusual(&self, call: &Call, result: Value) -> Option<Step> {
        Some(Step::Done(Ok(match (&call.command.op, result) {
            (_, Value::Int(-1)) => Answer::NotHeld,
            (Op::Acquire(_) | Op::Claim, Value::Int(millis)) => {
                Answer::busy(Duration::from_millis(millis as u64))
            }
            (Op::Renew, Value::Int(_)) => Answer::Restored(None),
            (Op::Acquire(_), Value::Array(parts)) => {
                return refusal(call, parts);
            }
            (Op::Claim, Value::BulkString(record)) => Answer::Recorded(record.into()),
            (Op::Claim, size @ Value::Array(_)) => {
                let (size,) = redis::from_redis_value(size).ok()?;
                Answer::LargeRecord { size }
            }
            (Op::Release(_), Value::Int(listeners)) => Answer::Released {
                listeners: listeners as u32,
            },
            (Op::Fence { .. }, Value::Int(fence)) => Answer::Granted(fence as u64, None),
            (Op::ReadMark, Value::Int(mark)) => Answer::Mark(mark as u64),
            (Op::Inspect, lock) => Answer::Held(Box::new(lock_info(&call.command, lock)?)),
            _ => return None,
        })))
    }
}

/// Its parts are the wait, the asker's place or 0, and some readers, each with its count of holds.
fn refusal(call: &Call, parts: Vec<Value>) -> Option<Step> {
    let mut values = parts.into_iter();
    let retry_after = Duration::from_millis(redis::from_redis_value(values.next()?).ok()?);
    let number = redis::from_redis_value(values.next()?).ok()?;
    let place = (number != 0).then_some(Place {
        number,
        provisional: None,
    });
    let mut readers: Vec<(String, u32)> =
        redis::from_redis_value(Value::Array(values.collect())).ok()?;
    // A reader with more holds than fit is taken to be alive. The lock's own TTL still ends it.
    let mut room = MAX_MARKERS;
    readers.retain(|(_, holds)| {
        let fits = *holds <= room;
        if fits {
            room -= holds;
        }
        fits
    });
    Some(if readers.is_empty() || call.hops >= MAX_READER_ROUNDS {
        Step::Done(Ok(Answer::Busy(Busy { retry_after, place })))
    } else {
        Step::Again(FollowUp::Readers(readers))
    })
}

fn failure(op: &Op, error: Value) -> Outcome {
    let text: String = redis::from_redis_value(error).unwrap_or_default();
    if text.contains("WRONGTYPE") {
        Err(Failure::NotALock)
    } else if matches!(op, Op::Record(_)) && text.contains("OOM") {
        Ok(Answer::NoRoom)
    } else {
        Err(Failure::Unknown(Cause::new(text)))
    }
}

fn lock_info(command: &Command, lock: Value) -> Option<LockInfo> {
    let (ttl, mode, mut holders): (u64, String, Vec<String>) =
        redis::from_redis_value(lock).ok()?;
    holders.truncate(LockInfo::MAX_HOLDERS);
    let kind = match mode.as_str() {
        "read" => Kind::Read,
        "write" => Kind::Write,
        _ if command.kind.permit_limit().is_some() => command.kind,
        _ => Kind::Plain,
    };
    Some(LockInfo {
        name: command.name.clone(),
        kind,
        holders,
        ttl: Duration::from_millis(ttl),
    })
}
