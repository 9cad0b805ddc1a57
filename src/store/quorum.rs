//! RedLock: a command counts once a majority of independent masters agree.
//!
//! The caller judges validity from when it sent the command, less a margin for drift, so a
//! majority that forms too late is worth nothing without any rule here.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::{BoxFuture, join_all};
use futures_util::stream::FuturesUnordered;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use super::backend::{Backend, Capabilities, call};
use super::command::{Answer, Command, Failure, Op, Outcome, ReleaseMode, Reply};
use super::listing::{BAD_CURSOR, Page};
use super::signal::Listener;
use crate::error::{Cause, Error};
use crate::name::LockName;
use crate::platform;

/// How long a claim or a split vote waits for the members that have yet to answer, beyond a round trip.
const STRAGGLERS: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub(crate) struct Quorum {
    members: Arc<[Arc<dyn Backend>]>,
    runtime: Handle,
}

/// Each member's index and outcome.
type Ballots = FuturesUnordered<oneshot::Receiver<(usize, Outcome)>>;

#[derive(Default)]
struct Tally {
    yes: usize,
    no: usize,
    failed: usize,
    /// How many have no record to fetch.
    absent: usize,
    /// A member had no room for a record.
    is_full: bool,
    /// The greatest grant or mark, or else the last agreeing answer.
    agreed: Option<Answer>,
    failure: Option<Failure>,
    granters: Vec<usize>,
}

impl Quorum {
    pub(crate) fn new(members: Vec<Arc<dyn Backend>>) -> Self {
        Self {
            members: members.into(),
            runtime: Handle::current(),
        }
    }

    fn majority(&self) -> usize {
        self.members.len() / 2 + 1
    }

    fn ask_all(&self, command: &Command) -> Ballots {
        self.ask(0..self.members.len(), command)
    }

    /// Callbacks rather than waiters, so that the members who answer late still run the command.
    fn ask(&self, members: impl IntoIterator<Item = usize>, command: &Command) -> Ballots {
        let ask = |index: usize| {
            let (sender, receiver) = oneshot::channel();
            let reply = Reply::callback(move |outcome| drop(sender.send((index, outcome))));
            self.members[index].submit(command.clone(), reply);
            receiver
        };
        members.into_iter().map(ask).collect()
    }

    /// Counts answers until the result is known, or for a claim until the stragglers have had their time.
    async fn count(&self, mut ballots: Ballots, op: &Op) -> Tally {
        let (majority, start) = (self.majority(), Instant::now());
        let mut tally = Tally::default();
        let mut patience = None;
        // A majority may lack a record that another member has, as after a restart. So a claim is not
        // decided until the rest have had their chance to answer.
        let hears_all = matches!(op, Op::Claim);
        while hears_all || (tally.yes < majority && tally.no < majority) {
            let ballot = match patience {
                Some(end) => timeout_at(end, ballots.next()).await.ok().flatten(),
                None => ballots.next().await,
            };
            let Some(ballot) = ballot else { break };
            let (member, outcome) = ballot.unwrap_or_else(|_| (0, Err(Failure::Stopped)));
            tally
                .granters
                .extend(matches!(outcome, Ok(Answer::Granted(..))).then_some(member));
            match outcome {
                // One record is proof that the work was done.
                Ok(record @ (Answer::Recorded(_) | Answer::LargeRecord { .. })) => {
                    return Tally {
                        agreed: Some(record),
                        ..tally
                    };
                }
                // One member's record is enough, so a fetch hears them all.
                Ok(Answer::NotHeld) if matches!(op, Op::Fetch { .. }) => tally.absent += 1,
                Ok(Answer::Busy(_) | Answer::NotHeld) => tally.no += 1,
                Ok(Answer::NoRoom) => {
                    tally.failed += 1;
                    tally.is_full = true;
                }
                Ok(Answer::Granted(fence, _)) if matches!(tally.agreed, Some(Answer::Granted(top, _)) if top > fence) =>
                {
                    tally.yes += 1;
                }
                Ok(Answer::Mark(mark)) if matches!(tally.agreed, Some(Answer::Mark(top)) if top > mark) =>
                {
                    tally.yes += 1;
                }
                Ok(answer) => (tally.yes, tally.agreed) = (tally.yes + 1, Some(answer)),
                Err(failure) => (tally.failed, tally.failure) = (tally.failed + 1, Some(failure)),
            }
            if tally.failed > self.members.len() - majority {
                break;
            }
            if matches!(op, Op::Acquire(_) | Op::Claim) && tally.yes + tally.no >= majority {
                patience.get_or_insert_with(|| Instant::now() + start.elapsed() + STRAGGLERS);
            }
        }
        tally
    }

    async fn decide(&self, command: &Command, ballots: Ballots) -> Outcome {
        if matches!(command.op, Op::Forget) {
            return forget_everywhere(ballots).await;
        }
        let tally = self.count(ballots, &command.op).await;
        let acquiring = matches!(command.op, Op::Acquire(_) | Op::Claim);
        let outcome = match tally.agreed {
            Some(Answer::Granted(fence, _)) if tally.yes >= self.majority() => {
                self.seal(command, fence, tally.granters).await
            }
            Some(record @ (Answer::Recorded(_) | Answer::LargeRecord { .. })) => Ok(record),
            // The majority is what keeps a lease, whatever any one member's replicas have.
            Some(Answer::Extended(_) | Answer::Restored(_)) if tally.yes >= self.majority() => {
                Ok(Answer::Extended(None))
            }
            Some(answer) if tally.yes >= self.majority() => Ok(answer),
            _ if acquiring && tally.yes + tally.no >= self.majority() => {
                // The pause is random so that two who split the vote do not meet again.
                let retry_after = Duration::from_millis(fastrand::u64(2..60));
                if tally.yes > 0 {
                    Ok(Answer::SplitVote { retry_after })
                } else {
                    Ok(Answer::busy(retry_after))
                }
            }
            // A member that says no may grant to another, so without a majority the lease is over.
            _ if !acquiring && tally.no > 0 && matches!(command.op, Op::Renew) => {
                Ok(Answer::NotHeld)
            }
            _ if tally.is_full => Ok(Answer::NoRoom),
            // A record is tried again until a majority has it, or has a successor.
            _ if matches!(command.op, Op::Record(_)) && tally.no < self.majority() => {
                Err(no_majority(tally.failure))
            }
            _ if tally.yes + tally.no + tally.absent >= self.majority() => Ok(Answer::NotHeld),
            _ => Err(no_majority(tally.failure)),
        };
        if acquiring && !matches!(outcome, Ok(Answer::Granted(..))) {
            drop(self.ask_all(&command.with(Op::Release(ReleaseMode::Quiet))));
        }
        outcome
    }

    /// Raises the granters' counters to the token. Any later majority has one of them grant after
    /// this, so its token is greater.
    async fn seal(&self, command: &Command, fence: u64, granters: Vec<usize>) -> Outcome {
        let raise = command.with(Op::Fence { floor: fence });
        let tally = self.count(self.ask(granters, &raise), &raise.op).await;
        if tally.yes >= self.majority() {
            Ok(Answer::Granted(fence, None))
        } else {
            Err(no_majority(tally.failure))
        }
    }

    /// Keeps the locks that a majority holds and that no earlier member has listed.
    async fn confirm(&self, member: usize, mut page: Page) -> Page {
        let ask = |(index, store): (usize, &Arc<dyn Backend>)| {
            let reachable = index != member && store.health().is_ok();
            let names = page.locks.iter().filter(|_| reachable);
            join_all(names.map(|lock| call(&**store, Command::on(lock.name.clone(), Op::Inspect))))
        };
        let views = join_all(self.members.iter().enumerate().map(ask)).await;
        let mut row = 0;
        page.locks.retain(|_| {
            let holds = |view: &&Vec<Outcome>| matches!(view.get(row), Some(Ok(Answer::Held(_))));
            let listed = views.iter().take(member).any(|view| holds(&view));
            let votes = 1 + views.iter().filter(holds).count();
            row += 1;
            !listed && votes >= self.majority()
        });
        page
    }
}

/// One member's record is enough for a replay, so every member must have answered.
async fn forget_everywhere(mut ballots: Ballots) -> Outcome {
    let mut answer = Answer::NotHeld;
    while let Some(ballot) = ballots.next().await {
        let (_, outcome) = ballot.map_err(|_| Failure::Stopped)?;
        if matches!(outcome?, Answer::Done) {
            answer = Answer::Done;
        }
    }
    Ok(answer)
}

fn no_majority(last: Option<Failure>) -> Failure {
    match last {
        Some(Failure::NotSent(cause) | Failure::Unknown(cause)) => {
            Failure::Unknown(Cause::new(format_args!("no majority answered: {cause}")))
        }
        other => other.unwrap_or_else(Failure::unexpected),
    }
}

impl Backend for Quorum {
    fn submit(&self, command: Command, reply: Reply) {
        let ballots = self.ask_all(&command);
        if !matches!(reply, Reply::Nobody) {
            let quorum = self.clone();
            platform::spawn(&self.runtime, async move {
                let outcome = quorum.decide(&command, ballots).await;
                let granted = matches!(outcome, Ok(Answer::Granted(..)));
                if !reply.send(outcome) && granted {
                    // Its waiter's own release may have overtaken this grant.
                    drop(quorum.ask_all(&command.with(Op::Release(ReleaseMode::Announce))));
                }
            });
        }
    }

    fn watch(&self, name: &LockName, listener: Arc<dyn Listener>) {
        self.members
            .iter()
            .for_each(|member| member.watch(name, listener.clone()));
    }

    fn unwatch(&self, name: &LockName) {
        self.members.iter().for_each(|member| member.unwatch(name));
    }

    fn is_shared(&self) -> bool {
        self.members.iter().any(|member| member.is_shared())
    }

    fn database(&self) -> i64 {
        self.members.first().map_or(0, |member| member.database())
    }

    /// Everyone listens to every member, so one is enough.
    fn broadcast<'a>(
        &'a self,
        channel: &'a LockName,
        message: &'a [u8],
    ) -> BoxFuture<'a, Result<usize, Cause>> {
        match self.members.iter().find(|member| member.health().is_ok()) {
            Some(member) => member.broadcast(channel, message),
            None => Box::pin(async { Err(Cause::new("no member of the quorum is up")) }),
        }
    }

    /// The cursor is `<member>/<that member's cursor>`.
    fn list<'a>(&'a self, cursor: &'a str) -> BoxFuture<'a, Result<Page, Error>> {
        Box::pin(async move {
            self.health().map_err(Error::Unavailable)?;
            let (index, inner) = if cursor.is_empty() {
                ("0", "")
            } else {
                cursor.split_once('/').ok_or(BAD_CURSOR)?
            };
            let index: usize = index.parse().map_err(|_| BAD_CURSOR)?;
            let member = self.members.get(index).ok_or(BAD_CURSOR)?;
            let mut page = match member.health() {
                Ok(()) => self.confirm(index, member.list(inner).await?).await,
                Err(_) => Page::default(),
            };
            page.next = match page.next {
                Some(inner) => Some(format!("{index}/{inner}")),
                None => (index + 1 < self.members.len()).then(|| format!("{}/", index + 1)),
            };
            Ok(page)
        })
    }

    fn health(&self) -> Result<(), Cause> {
        let mut down = self
            .members
            .iter()
            .filter_map(|member| member.health().err());
        down.nth(self.members.len() - self.majority())
            .map_or(Ok(()), Err)
    }

    fn has_stopped(&self) -> bool {
        self.members.iter().any(|member| member.has_stopped())
    }

    fn outage(&self, name: &LockName) -> Option<(Instant, Cause)> {
        let mut outages: Vec<_> = self
            .members
            .iter()
            .filter_map(|member| member.outage(name))
            .collect();
        outages.sort_by_key(|(since, _)| *since);
        outages
            .into_iter()
            .nth(self.members.len() - self.majority())
    }

    fn shares_counter(&self, name: &LockName, other: &LockName) -> bool {
        self.members
            .iter()
            .all(|member| member.shares_counter(name, other))
    }

    fn owes_releases(&self) -> bool {
        self.members
            .iter()
            .filter(|member| !member.owes_releases())
            .count()
            < self.majority()
    }

    fn unix_time(&self) -> Duration {
        self.members
            .first()
            .map_or(Duration::ZERO, |member| member.unix_time())
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::Quorum {
            members: self.members.len() as u64,
        }
    }
}
