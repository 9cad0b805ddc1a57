//! The store as the engine sees it: a method for each operation, with a reply of its own type.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::oneshot;

use super::backend::Backend;
use super::command::{
    Answer, Busy, Command, Failure, Holder, LineUse, Op, Outcome, ReleaseMode, Reply,
};
use super::listing::LockInfo;
use super::proof::Provisional;
use crate::kind::Kind;
use crate::name::{LockName, Space};

#[derive(Clone)]
pub(crate) struct Store(Arc<dyn Backend>);

/// A lease, whether it is held or is being asked for.
#[derive(Clone)]
pub(crate) struct LeaseSpec {
    pub(crate) name: LockName,
    pub(crate) holder: Holder,
    pub(crate) kind: Kind,
    pub(crate) ttl: Duration,
}

/// The reply to an acquire, and to a claim whose name has no record.
pub(crate) enum Attempt {
    /// The number is above that of every earlier grant of the name.
    Granted(u64, Option<Provisional>),
    Busy(Busy),
    /// A quorum's members disagreed, so the name may have no holder.
    SplitVote {
        retry_after: Duration,
    },
}

pub(crate) enum Renewal {
    Extended(Option<Provisional>),
    /// A new master lacked the lease, and has it now.
    Restored(Option<Provisional>),
    NotHeld,
}

pub(crate) struct Released {
    pub(crate) was_held: bool,
    /// How many processes are known to listen for the name, perhaps this one among them.
    pub(crate) listeners: u32,
}

pub(crate) enum Recording {
    Stored,
    NoRoom,
    /// Someone else has claimed the name since.
    Superseded,
}

/// The reply to a command that has been submitted. If this is dropped, the command may be skipped.
pub(crate) struct Pending<T> {
    receiver: oneshot::Receiver<Outcome>,
    read: fn(Answer) -> Option<T>,
}

impl<T> Future for Pending<T> {
    type Output = Result<T, Failure>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let outcome = ready!(Pin::new(&mut self.receiver).poll(cx));
        Poll::Ready(read(outcome.unwrap_or(Err(Failure::Stopped)), self.read))
    }
}

/// This is the one place where an answer that does not fit its command is dealt with.
fn read<T>(outcome: Outcome, reader: fn(Answer) -> Option<T>) -> Result<T, Failure> {
    reader(outcome?).ok_or_else(Failure::unexpected)
}

fn attempt(answer: Answer) -> Option<Attempt> {
    match answer {
        Answer::Granted(grant, provisional) => Some(Attempt::Granted(grant, provisional)),
        Answer::Busy(busy) => Some(Attempt::Busy(busy)),
        Answer::SplitVote { retry_after } => Some(Attempt::SplitVote { retry_after }),
        _ => None,
    }
}

fn renewal(answer: Answer) -> Option<Renewal> {
    match answer {
        Answer::Extended(provisional) => Some(Renewal::Extended(provisional)),
        Answer::Restored(provisional) => Some(Renewal::Restored(provisional)),
        Answer::NotHeld => Some(Renewal::NotHeld),
        _ => None,
    }
}

fn was_there(answer: Answer) -> Option<bool> {
    match answer {
        Answer::Done => Some(true),
        Answer::NotHeld => Some(false),
        _ => None,
    }
}

impl LeaseSpec {
    fn command(self, op: Op) -> Command {
        Command {
            op,
            name: self.name,
            holder: self.holder,
            kind: self.kind,
            ttl: self.ttl,
        }
    }
}

impl Store {
    pub(crate) fn new(backend: Arc<dyn Backend>) -> Self {
        Self(backend)
    }

    /// For what is not a command: signals, health and the listing.
    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.0
    }

    fn call<T>(&self, command: Command, read: fn(Answer) -> Option<T>) -> Pending<T> {
        let (sender, receiver) = oneshot::channel();
        self.0.submit(command, Reply::Waiter(sender));
        Pending { receiver, read }
    }

    pub(crate) fn acquire(&self, lease: LeaseSpec, line: LineUse) -> Pending<Attempt> {
        self.call(lease.command(Op::Acquire(line)), attempt)
    }

    /// An acquire for a holder that several callers share. If its reply is dropped, a grant is not
    /// released as usual, since the others may be relying on it. `answered` runs on the store's task after
    /// every answer, and is told whether that is such an unclaimed grant.
    pub(crate) fn acquire_shared(
        &self,
        lease: LeaseSpec,
        line: LineUse,
        answered: impl FnOnce(bool) + Send + 'static,
    ) -> Pending<Attempt> {
        let (sender, receiver) = oneshot::channel();
        let reply = Reply::callback(move |outcome| {
            let undelivered = sender.send(outcome);
            answered(matches!(undelivered, Err(Ok(Answer::Granted(..)))));
        });
        self.0.submit(lease.command(Op::Acquire(line)), reply);
        Pending {
            receiver,
            read: attempt,
        }
    }

    /// An acquire, unless the name has a record. A large record is left for [`Self::fetch`].
    pub(crate) fn claim(&self, lease: LeaseSpec) -> Pending<Lookup> {
        self.call(lease.command(Op::Claim), |answer| match answer {
            Answer::Recorded(record) => Some(Lookup::Recorded(record)),
            Answer::LargeRecord { size } => Some(Lookup::LargeRecord { size }),
            answer => attempt(answer).map(Lookup::Unrecorded),
        })
    }

    /// Returns `None` if the record has expired.
    pub(crate) fn fetch(&self, name: LockName, size: usize) -> Pending<Option<Bytes>> {
        self.call(
            Command::on(name, Op::Fetch { size }),
            |answer| match answer {
                Answer::Recorded(record) => Some(Some(record)),
                Answer::NotHeld => Some(None),
                _ => None,
            },
        )
    }

    /// Replaces a claim with its record, which is kept for the `ttl` of `claim`.
    pub(crate) fn record(&self, claim: LeaseSpec, record: Bytes) -> Pending<Recording> {
        self.call(claim.command(Op::Record(record)), |answer| match answer {
            Answer::Done => Some(Recording::Stored),
            Answer::NoRoom => Some(Recording::NoRoom),
            Answer::NotHeld => Some(Recording::Superseded),
            _ => None,
        })
    }

    /// Adds a lease to a lock that `host` holds.
    pub(crate) fn join(&self, lease: LeaseSpec, host: Holder) -> Pending<Renewal> {
        self.call(lease.command(Op::Join(Box::new(host))), renewal)
    }

    /// `then` runs on the store's task, so it must be brief.
    pub(crate) fn renew(
        &self,
        lease: LeaseSpec,
        then: impl FnOnce(Result<Renewal, Failure>) + Send + 'static,
    ) {
        let reply = Reply::callback(move |outcome| then(read(outcome, renewal)));
        self.0.submit(lease.command(Op::Renew), reply);
    }

    /// `then` hears how the first attempt went. After a failure, the store goes on trying.
    pub(crate) fn release(
        &self,
        lease: LeaseSpec,
        mode: ReleaseMode,
        then: impl FnOnce(Result<Released, Failure>) + Send + 'static,
    ) {
        let released = |answer| match answer {
            Answer::Released { listeners } => Some(Released {
                was_held: true,
                listeners,
            }),
            Answer::NotHeld => Some(Released {
                was_held: false,
                listeners: 0,
            }),
            _ => None,
        };
        let reply = Reply::callback(move |outcome| then(read(outcome, released)));
        self.0.submit(lease.command(Op::Release(mode)), reply);
    }

    /// Turns a write lease into a read lease.
    pub(crate) fn downgrade(&self, lease: LeaseSpec) {
        self.0.submit(lease.command(Op::Downgrade), Reply::Nobody);
    }

    pub(crate) fn inspect(&self, name: LockName) -> Pending<Option<LockInfo>> {
        let mut command = Command::on(name, Op::Inspect);
        if Space::of(&command.name).0 == Space::Permits {
            command.kind = Kind::Permits(0);
        }
        self.call(command, |answer| match answer {
            Answer::Held(lock) => Some(Some(*lock)),
            Answer::NotHeld => Some(None),
            _ => None,
        })
    }

    /// Returns whether the lock was held.
    pub(crate) fn force_release(&self, name: LockName, channel: LockName) -> Pending<bool> {
        self.call(Command::on(name, Op::Break(channel)), was_there)
    }

    /// Deletes a record, and returns whether there was one.
    pub(crate) fn forget(&self, name: LockName) -> Pending<bool> {
        self.call(Command::on(name, Op::Forget), was_there)
    }

    pub(crate) fn read_mark(&self, name: LockName) -> Pending<u64> {
        self.call(Command::on(name, Op::ReadMark), |answer| match answer {
            Answer::Mark(mark) => Some(mark),
            _ => None,
        })
    }

    /// This is sent even if its reply is dropped.
    pub(crate) fn raise_mark(&self, name: LockName, mark: u64, keep: Duration) -> Pending<()> {
        let (sender, receiver) = oneshot::channel();
        let command = Command {
            ttl: keep,
            ..Command::on(name, Op::RaiseMark(mark))
        };
        self.0.submit(
            command,
            Reply::callback(move |outcome| drop(sender.send(outcome))),
        );
        Pending {
            receiver,
            read: |answer| matches!(answer, Answer::Done).then_some(()),
        }
    }

    /// Makes the number of every later grant of `name` greater than `floor`.
    pub(crate) fn raise_counter(&self, name: LockName, floor: u64) -> Pending<()> {
        self.call(Command::on(name, Op::Fence { floor }), |answer| {
            matches!(answer, Answer::Granted(..)).then_some(())
        })
    }
}

/// The reply to a claim.
pub(crate) enum Lookup {
    Unrecorded(Attempt),
    Recorded(Bytes),
    LargeRecord { size: usize },
}
