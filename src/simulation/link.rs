//! One process's connection to one server. It keeps the promises of [`Backend`] and no others.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};

use super::server::Server;
use crate::error::{Cause, Error};
use crate::name::LockName;
use crate::platform::Process;
use crate::store::{Backend, Command, Failure, Listener, Op, Outcome, Page, Reply, Signal};

/// How long a process waits for a reply that is not coming.
const TIMEOUT: Duration = Duration::from_millis(300);

#[derive(Clone, Copy)]
pub(super) struct Network {
    /// The time each way, in milliseconds, is drawn from between these.
    pub(super) latency: (u64, u64),
    /// The chance of each kind of fault, for each message.
    pub(super) fault_rate: f64,
}

impl Network {
    fn fails(self) -> bool {
        fastrand::f64() < self.fault_rate
    }

    fn delay(self) -> Duration {
        if self.fails() {
            return late();
        }
        Duration::from_millis(fastrand::u64(self.latency.0..=self.latency.1))
    }
}

fn late() -> Duration {
    let longest = [20, 400, 4000][fastrand::usize(..3)];
    Duration::from_millis(fastrand::u64(1..longest))
}

enum Message {
    Command(Command, Reply),
    Watch(LockName, Arc<dyn Listener>),
    Unwatch(LockName),
}

pub(super) struct Link {
    network: Network,
    /// When it was made, and what its wall clock said then. Those of two processes differ by seconds.
    made: (Instant, Duration),
    outbox: mpsc::UnboundedSender<(Instant, Message)>,
}

#[derive(Clone)]
struct Wire {
    network: Network,
    server: Arc<Server>,
    process: Arc<Process>,
    process_id: usize,
}

impl Link {
    pub(super) fn new(
        server: Arc<Server>,
        process: Arc<Process>,
        process_id: usize,
        network: Network,
    ) -> Self {
        let (outbox, mut messages) = mpsc::unbounded_channel();
        let wire = Wire {
            network,
            server,
            process,
            process_id,
        };
        tokio::spawn(async move {
            while let Some((arrival, message)) = messages.recv().await {
                sleep_until(arrival).await;
                wire.deliver(message);
            }
        });
        let made = (
            Instant::now(),
            Duration::from_millis(fastrand::u64(1_000_000..1_003_000)),
        );
        Self {
            network,
            made,
            outbox,
        }
    }

    fn send(&self, message: Message) {
        _ = self
            .outbox
            .send((Instant::now() + self.network.delay(), message));
    }
}

impl Wire {
    fn deliver(&self, message: Message) {
        match message {
            Message::Command(command, reply) => self.run(command, reply),
            Message::Unwatch(name) => self.server.unsubscribe(&name, self.process_id),
            Message::Watch(name, listener) => {
                // The server owns the subscriber, so the subscriber must not own the server.
                let (network, process) = (self.network, self.process.clone());
                let subscriber = move |signal| pass_signal(network, &process, &listener, signal);
                self.server
                    .subscribe(name, self.process_id, Box::new(subscriber));
            }
        }
    }

    fn run(&self, command: Command, reply: Reply) {
        let timed_out = || Err(Failure::Unknown(Cause::new("timed out")));
        let is_retried = matches!(command.op, Op::Release(_) | Op::Downgrade);
        if self.network.fails() {
            // The request is lost, or it turns up when the process has stopped waiting for it.
            if is_retried || fastrand::bool() {
                self.run_late(command);
            }
            return self.answer(TIMEOUT, reply, timed_out());
        }
        let outcome = self.server.run(&command);
        if self.network.fails() {
            self.run_late(command);
        }
        if self.network.fails() {
            self.answer(TIMEOUT, reply, timed_out());
        } else {
            self.answer(self.network.delay(), reply, outcome);
        }
    }

    fn run_late(&self, command: Command) {
        let (server, delay) = (self.server.clone(), late());
        tokio::spawn(async move {
            sleep(delay).await;
            _ = server.run(&command);
        });
    }

    fn answer(&self, delay: Duration, reply: Reply, outcome: Outcome) {
        let arrival = Instant::now() + delay;
        tokio::spawn(self.process.clone().run(async move {
            sleep_until(arrival).await;
            reply.send(outcome);
        }));
    }
}

/// A signal is dropped, delivered, or delivered twice.
fn pass_signal(
    network: Network,
    process: &Arc<Process>,
    listener: &Arc<dyn Listener>,
    signal: Signal,
) {
    let copies = usize::from(!network.fails()) + usize::from(network.fails());
    for _ in 0..copies {
        let (listener, arrival) = (listener.clone(), Instant::now() + network.delay());
        tokio::spawn(process.clone().run(async move {
            sleep_until(arrival).await;
            listener.hear(signal);
        }));
    }
}

impl Backend for Link {
    fn submit(&self, command: Command, reply: Reply) {
        self.send(Message::Command(command, reply));
    }

    fn watch(&self, name: &LockName, listener: Arc<dyn Listener>) {
        self.send(Message::Watch(name.clone(), listener));
    }

    fn unwatch(&self, name: &LockName) {
        self.send(Message::Unwatch(name.clone()));
    }

    fn list<'a>(&'a self, _: &'a str) -> BoxFuture<'a, Result<Page, Error>> {
        Box::pin(async { Err(Error::Unsupported("the simulation lists nothing")) })
    }

    fn unix_time(&self) -> Duration {
        self.made.1 + self.made.0.elapsed()
    }

    fn health(&self) -> Result<(), Cause> {
        Ok(())
    }
}
