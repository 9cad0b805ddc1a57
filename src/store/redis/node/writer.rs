//! Sends one connection's batches, and reads their replies.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use deadpool_redis::redis::{Pipeline, ServerError, Value};
use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use tokio::sync::mpsc;
use tokio::task::unconstrained;
use tokio::time::Instant;

use super::server::{Dispatcher, Redirect, Server, WAITS_IN_FLIGHT};
use super::standing::Durability;
use crate::error::{Cause, ConnectError};
use crate::store::redis::connect::Connection;
use crate::store::redis::protocol::batch::{self, Batch, Packer, Terms};
use crate::store::redis::protocol::call::{Call, FollowUp, Packing};
use crate::store::redis::protocol::layout::Layout;
use crate::store::redis::protocol::results::{Results, Step};
use crate::store::redis::protocol::{errors, fetch, release};
use crate::store::redis::safety::write_gate::{MissingLease, Refusal};
use crate::store::{Answer, BATCH_SIZE, BATCHES_IN_FLIGHT, Busy, Failure, Op, Outcome};

/// No batch is started while this many bytes are out. Whatever else shares the network waits behind
/// no more than these and one record.
const MAX_BYTES_IN_FLIGHT: usize = 1 << 20;
/// A large batch gets the time that it takes at this rate, on top of the usual time-out.
const SLOWEST_BYTES_PER_SECOND: u32 = 256 * 1024;
/// Up to this many batches may be in flight if they are small, so that a caller need not wait a round
/// trip for room when Redis is far away.
const MAX_BATCHES: usize = 16;
/// Under load, a batch with fewer calls than this first lets other tasks add theirs.
const TINY_BATCH: usize = 32;
/// From this many calls on, a batch is sent as two halves.
const HALVED_BATCH: usize = 128;
const DELIVERIES_PER_TASK: usize = 32;

/// Every call that it takes from its queue goes back to the dispatcher exactly once, unless its
/// waiter has left. Between awaits each is in one of its fields, so that [`Self::fail_all`] finds it if the task is cut short.
pub(super) struct Writer {
    server: Arc<Server>,
    dispatcher: Weak<dyn Dispatcher>,
    queue: mpsc::UnboundedReceiver<Call>,
    /// Taken from the queue, and not yet packed.
    gathered: Vec<Call>,
    in_flight: VecDeque<Batch>,
    /// Done in Redis, and worth something only if the master can be proven.
    awaiting_proof: Vec<(Call, Step)>,
}

impl Writer {
    pub(super) fn new(
        server: Arc<Server>,
        dispatcher: Weak<dyn Dispatcher>,
        queue: mpsc::UnboundedReceiver<Call>,
    ) -> Self {
        Self {
            server,
            dispatcher,
            queue,
            gathered: Vec::new(),
            in_flight: VecDeque::new(),
            awaiting_proof: Vec::new(),
        }
    }

    /// Waits until there is a call to send.
    pub(super) async fn wait_for_work(&mut self) {
        if self.gathered.is_empty() && self.queue.recv_many(&mut self.gathered, 1).await == 0 {
            std::future::pending::<()>().await;
        }
    }

    pub(super) fn close(&mut self) {
        self.queue.close();
    }

    pub(super) fn fail_all(&mut self, cause: &Cause) {
        let Some(dispatcher) = self.dispatcher.upgrade() else {
            return;
        };
        let unproven = self.awaiting_proof.drain(..).map(|(call, _)| call);
        for call in unproven.chain(self.in_flight.drain(..).flat_map(Batch::into_calls)) {
            dispatcher.finish(call, Err(Failure::Unknown(cause.clone())));
        }
        let queued = std::iter::from_fn(|| self.queue.try_recv().ok());
        for call in self.gathered.drain(..).chain(queued) {
            dispatcher.finish(call, Err(Failure::NotSent(cause.clone())));
        }
    }

    fn bytes_in_flight(&self) -> usize {
        self.in_flight.iter().map(|batch| batch.bytes).sum()
    }

    fn has_room(&self) -> bool {
        let calls: usize = self.in_flight.iter().map(Batch::len).sum();
        let waits = self.in_flight.iter().filter(|batch| batch.wait_for > 0);
        self.in_flight.len() < MAX_BATCHES
            && waits.count() < WAITS_IN_FLIGHT
            && calls < BATCHES_IN_FLIGHT * BATCH_SIZE
            && self.bytes_in_flight() < MAX_BYTES_IN_FLIGHT
    }

    /// Returns when the connection can no longer be used.
    pub(super) async fn serve(&mut self, connection: &Connection, layout: Layout) -> ConnectError {
        let mut packer = Packer::new(layout);
        let mut replies = FuturesOrdered::new();
        let mut redialled = self.server.redialled.subscribe();
        let mut is_crowded = false;
        let mut batch_size = BATCH_SIZE;
        loop {
            while !self.gathered.is_empty() && self.has_room() {
                let count = batch::fitting(&self.gathered).min(batch_size);
                let calls = self.gathered.drain(..count).collect();
                let Some(pipeline) = self.prepare(calls, &mut packer) else {
                    continue;
                };
                let transfer =
                    Duration::from_secs(self.bytes_in_flight() as u64) / SLOWEST_BYTES_PER_SECOND;
                let mut connection = connection.clone();
                connection
                    .redis
                    .set_response_timeout(self.server.context.timeout + transfer);
                let sent = Instant::now();
                // A send that tokio's budget put off could be overtaken by the next batch's.
                replies.push_back(unconstrained(async move {
                    (sent, connection.send(pipeline).await)
                }));
            }
            let takes_more = self.gathered.is_empty() && self.has_room();
            tokio::select! {
                biased;
                Some((sent, reply)) = replies.next() => {
                    if self.awaiting_proof.is_empty() {
                        redialled.mark_unchanged();
                    }
                    let concluded = match reply {
                        Ok(values) => self.handle_replies(values, sent, &mut packer),
                        Err(error) => Err(self.server.explain(&error)),
                    };
                    match concluded {
                        Ok(count) => is_crowded = count > 2,
                        Err(error) => return error,
                    }
                }
                _ = redialled.changed(), if !self.awaiting_proof.is_empty() => {
                    let promises = std::mem::take(&mut self.awaiting_proof);
                    let durability = self.server.standing.lock().durability(0);
                    if let Some(dispatcher) = self.dispatcher.upgrade() {
                        let outcomes = self.resolve(promises, &durability, &*dispatcher);
                        deliver(dispatcher, outcomes);
                    }
                }
                1.. = self.queue.recv_many(&mut self.gathered, BATCH_SIZE), if takes_more => {
                    // Under load, the first task to submit wakes this one ahead of the others
                    // that are about to. Letting them run fills the batch, and takes no timer.
                    if (is_crowded || !replies.is_empty()) && self.gathered.len() < TINY_BATCH {
                        tokio::task::yield_now().await;
                        let room = BATCH_SIZE - self.gathered.len();
                        let more = std::iter::from_fn(|| self.queue.try_recv().ok());
                        self.gathered.extend(more.take(room));
                    }
                    // With all the callers in one batch, Redis and this process would take turns
                    // to be idle. Two halves keep both busy.
                    let count = self.gathered.len();
                    let halves = (HALVED_BATCH..BATCH_SIZE).contains(&count);
                    batch_size = if halves { count.div_ceil(2) } else { BATCH_SIZE };
                }
                // The queue has closed, so the node has been dropped.
                else => return ConnectError::transient("the master has changed"),
            }
        }
    }

    /// Refuses what the write gate forbids, and packs the rest.
    fn prepare(&mut self, mut calls: Vec<Call>, packer: &mut Packer) -> Option<Pipeline> {
        // A call that is fetching its token has been granted, and must go on so as to be released.
        calls.retain(|call| !call.reply.is_abandoned() || call.is_fetching_token());
        let gate = self.server.standing.lock().gate();
        if let Err(refusal) = gate.grants {
            let is_refused = |call: &mut Call| match call.command.op {
                // Even a renewal that cannot count may show that its lease is gone.
                Op::Renew => gate.missing_lease == MissingLease::Undecided,
                Op::ReadMark => true,
                _ => call.is_acquire() || (call.is_promise() && !gate.writes),
            };
            let dispatcher = self.dispatcher.upgrade()?;
            let cause = self.server.standing.lock().explain(refusal);
            for call in calls.extract_if(.., is_refused) {
                dispatcher.finish(call, Err(Failure::NotSent(cause.clone())));
            }
            if refusal == Refusal::Unproven {
                self.server.context.survey_now.notify_waiters();
            }
        }
        if calls.is_empty() {
            return None;
        }
        let terms = Terms {
            wait_for: gate.wait_for,
            ack_time: self.server.ack_time(),
            offers: gate.grants.is_ok(),
            restores: gate.missing_lease == MissingLease::Restored,
        };
        let (batch, pipeline) =
            packer.pack(&self.server.context.keys, calls, &terms, &self.in_flight);
        self.in_flight.push_back(batch);
        Some(pipeline)
    }

    /// Answers the oldest batch's calls, and returns how many there were.
    fn handle_replies(
        &mut self,
        mut values: Vec<Value>,
        sent: Instant,
        packer: &mut Packer,
    ) -> Result<usize, ConnectError> {
        self.check_echo(values.pop())?;
        let (Some(batch), Some(dispatcher)) =
            (self.in_flight.pop_front(), self.dispatcher.upgrade())
        else {
            return Ok(0);
        };
        let (count, wait_for) = (batch.len(), batch.wait_for);
        let mut acknowledgements = 0;
        if wait_for > 0
            && let Some(Value::Int(replicas)) = values.pop()
        {
            acknowledgements = replicas as usize;
        }
        let steps = self.read(batch, values, packer, &*dispatcher);
        self.track_replicas(&steps, sent, wait_for, acknowledgements);
        let durability = self.durability(&steps, acknowledgements);
        let outcomes = self.resolve(steps, &durability, &*dispatcher);
        deliver(dispatcher, outcomes);
        Ok(count)
    }

    fn check_echo(&self, reply: Option<Value>) -> Result<(), ConnectError> {
        let expected = self
            .in_flight
            .front()
            .map(|batch| batch.echo.to_string().into_bytes());
        match reply {
            Some(Value::BulkString(echo)) if Some(&echo) == expected.as_ref() => Ok(()),
            Some(Value::ServerError(error)) => Err(self.server.explain(&error.into())),
            _ => Err(ConnectError::transient("a reply from Redis was lost")),
        }
    }

    /// Pairs each call with its result. Those that Redis refused as a whole are dealt with here.
    fn read(
        &self,
        batch: Batch,
        values: Vec<Value>,
        packer: &mut Packer,
        dispatcher: &dyn Dispatcher,
    ) -> Vec<(Call, Step)> {
        let mut steps = Vec::with_capacity(batch.len());
        let mut values = values.into_iter();
        for call in batch.releases {
            match release::decode(&mut values, &call.command, batch.layout) {
                Ok(outcome) => steps.push((call, Step::Done(outcome))),
                Err(error) => self.handle_refusal(vec![call], &error, packer, dispatcher),
            }
        }
        for mut group in batch.groups {
            let reply = values.nth(usize::from(group.asking)).unwrap_or_default();
            if group.is_fetch {
                match fetch::decode(reply) {
                    Ok(outcome) => {
                        steps.extend(group.calls.pop().map(|call| (call, Step::Done(outcome))))
                    }
                    Err(error) => self.handle_refusal(group.calls, &error, packer, dispatcher),
                }
                continue;
            }
            if let Value::ServerError(error) = &reply {
                self.handle_refusal(group.calls, error, packer, dispatcher);
                continue;
            }
            let mut results = Results::new(reply);
            for call in group.calls {
                let step = match &mut results {
                    Some(results) => results.next(&call),
                    None => Step::Done(Err(Failure::unexpected())),
                };
                steps.push((call, step));
            }
        }
        steps
    }

    /// Learns from a batch's `WAIT`, and keeps the endings that a replica may lack.
    fn track_replicas(
        &self,
        steps: &[(Call, Step)],
        sent: Instant,
        wait_for: usize,
        acknowledgements: usize,
    ) {
        let server = &self.server;
        let replicas = server.standing.lock().replica_count();
        if replicas == 0 {
            return;
        }
        if acknowledgements < wait_for {
            server
                .standing
                .lock()
                .measured(acknowledgements, acknowledgements);
            server.suspect();
        }
        // `WAIT` vouches only for what its connection has written.
        if acknowledgements >= replicas && steps.iter().any(must_survive_failover) {
            return server.mark_replicated(sent);
        }
        let (mut backlog, now) = (server.backlog.lock(), Instant::now());
        for (call, step) in steps {
            // An ending that found nothing may be one that was sent again, and is still unreplicated.
            let has_ended = matches!(step, Step::Done(Ok(Answer::Released { .. } | Answer::Done)));
            if call.is_ending() && (has_ended || call.give_up.is_some()) {
                backlog.keep(call, now);
            } else if matches!(call.command.op, Op::Forget) {
                backlog.drop_record(&call.command.name);
            }
        }
    }

    /// What the promises among a batch's results are worth.
    fn durability(&self, steps: &[(Call, Step)], acknowledgements: usize) -> Durability {
        if !steps.iter().any(must_survive_failover) {
            return Durability::Counts(None);
        }
        let mut standing = self.server.standing.lock();
        if standing.prefers_new_proof(acknowledgements) {
            Durability::AwaitsProof
        } else {
            standing.durability(acknowledgements)
        }
    }

    /// Marks each promise with what it rests on, sends the follow-ups, and returns what is final.
    fn resolve(
        &mut self,
        steps: Vec<(Call, Step)>,
        durability: &Durability,
        dispatcher: &dyn Dispatcher,
    ) -> Vec<(Call, Outcome)> {
        let mut outcomes = Vec::with_capacity(steps.len());
        for entry in steps {
            let provisional = match durability {
                _ if !must_survive_failover(&entry) => None,
                Durability::Counts(provisional) => provisional.clone(),
                Durability::AwaitsProof => {
                    self.awaiting_proof.push(entry);
                    self.server.redial_now.notify_one();
                    continue;
                }
                Durability::Nothing(cause) => {
                    outcomes.push((entry.0, Err(Failure::Unknown(cause.clone()))));
                    continue;
                }
            };
            let (mut call, step) = entry;
            let outcome = match step {
                Step::Done(Ok(Answer::Granted(fence, _))) => {
                    match call.follow_up.take().map(|step| *step) {
                        Some(FollowUp::Token(lock)) => Ok(Answer::Granted(fence, lock)),
                        _ => Ok(Answer::Granted(fence, provisional)),
                    }
                }
                Step::Done(Ok(Answer::Extended(_))) => Ok(Answer::Extended(provisional)),
                Step::Done(Ok(Answer::Restored(_))) => Ok(Answer::Restored(provisional)),
                Step::Done(Ok(Answer::Busy(mut busy))) => {
                    if let Some(place) = &mut busy.place {
                        place.provisional = provisional;
                    }
                    Ok(Answer::Busy(busy))
                }
                Step::Done(outcome) => outcome,
                Step::Again(mut follow_up) => {
                    // The lock is held, so a number drawn now is still above every earlier one.
                    if let FollowUp::Token(lock) = &mut follow_up {
                        *lock = provisional;
                        call.command.op = Op::Fence { floor: 0 };
                    }
                    call.follow_up = Some(Box::new(follow_up));
                    call.asking = false;
                    dispatcher.resend(call, None);
                    continue;
                }
            };
            if matches!(outcome, Err(Failure::Unknown(_))) {
                self.server.suspect();
            }
            outcomes.push((call, outcome));
        }
        outcomes
    }

    /// Handles a release or a script call that Redis refused as a whole.
    fn handle_refusal(
        &self,
        calls: Vec<Call>,
        error: &ServerError,
        packer: &mut Packer,
        dispatcher: &dyn Dispatcher,
    ) {
        let is_shared = calls.len() > 1;
        for mut call in calls {
            let mut redirect = None;
            match error.code() {
                "NOSCRIPT" => {
                    packer.load = true;
                    call.asking = false;
                }
                _ if errors::is_cross_slot(error) && packer.layout == Layout::Whole => {
                    packer.layout = Layout::Proxy;
                }
                "TRYAGAIN" | "ASK" if is_shared => call.packing = Packing::Alone,
                "TRYAGAIN" if call.packing != Packing::LockKeyOnly => {
                    call.packing = Packing::LockKeyOnly;
                    call.asking = false;
                }
                code @ ("MOVED" | "ASK") => {
                    call.asking = code == "ASK";
                    if call.asking && call.packing == Packing::Shared {
                        call.packing = Packing::Alone;
                    }
                    redirect = self.redirect(error);
                    self.server.context.survey_now.notify_waiters();
                }
                _ => {
                    self.server.suspect();
                    dispatcher.finish(call, Err(Failure::Unknown(Cause::new(error))));
                    continue;
                }
            }
            dispatcher.resend(call, redirect);
        }
    }

    /// Reads the `<slot> <host>:<port>` of a `MOVED` or an `ASK`.
    fn redirect(&self, error: &ServerError) -> Option<Redirect> {
        let (host, port) = error.details()?.split(' ').nth(1)?.rsplit_once(':')?;
        let to = self.server.endpoint.neighbour(host, port.parse().ok()?);
        Some(Redirect {
            to,
            from: self.server.endpoint.clone(),
        })
    }
}

/// Whether Redis has written something that a failover must keep. A place in a line is such a
/// thing, because a lock that is passed to it is valid from when the place was asked for.
fn must_survive_failover((call, step): &(Call, Step)) -> bool {
    call.is_promise()
        && matches!(
            step,
            Step::Done(Ok(Answer::Granted(..)
                | Answer::Extended(_)
                | Answer::Restored(_)
                | Answer::Busy(Busy { place: Some(_), .. })
                | Answer::Done))
                | Step::Again(FollowUp::Token(_))
        )
}

/// Shares a large batch's deliveries out among tasks. A thread that is woken for the first waiters
/// then finds more to do, instead of going to sleep and being woken again every few.
fn deliver(dispatcher: Arc<dyn Dispatcher>, mut outcomes: Vec<(Call, Outcome)>) {
    while outcomes.len() > DELIVERIES_PER_TASK {
        let share = outcomes.split_off(outcomes.len() - DELIVERIES_PER_TASK);
        let dispatcher = dispatcher.clone();
        tokio::spawn(async move { deliver(dispatcher, share) });
    }
    for (call, outcome) in outcomes {
        dispatcher.finish(call, outcome);
    }
}
