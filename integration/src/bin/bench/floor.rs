//! A minimal hand-written lock: `SET NX PX` and an owner-checked release, pipelined, behind
//! a mutex for each name in the process. It has no renewal, no fencing, no order and no waking.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use integration::redis::aio::MultiplexedConnection;
use integration::redis::{self, Cmd, Value};
use tokio::sync::{mpsc, oneshot};

const RELEASE: &str = include_str!("release.lua");
/// Two pipelines of this size keep both Redis and the client busy.
const PIPELINE: usize = 256;

type Request = (Cmd, Option<oneshot::Sender<Value>>);

#[derive(Clone)]
pub struct Floor {
    requests: mpsc::UnboundedSender<Request>,
    names: Arc<Mutex<HashMap<String, Arc<tokio::sync::Mutex<()>>>>>,
    release_hash: Arc<str>,
}

impl Floor {
    pub async fn connect(url: &str) -> Self {
        let client = redis::Client::open(url).expect("a URL");
        let mut connection = client
            .get_multiplexed_async_connection()
            .await
            .expect("Redis is up");
        let hash: String = redis::cmd("SCRIPT")
            .arg("LOAD")
            .arg(RELEASE)
            .query_async(&mut connection)
            .await
            .expect("it loads");
        let (requests, queue) = mpsc::unbounded_channel();
        tokio::spawn(send_all(connection, queue));
        Self {
            requests,
            names: Arc::default(),
            release_hash: hash.into(),
        }
    }

    async fn call(&self, command: Cmd) -> Option<Value> {
        let (sender, receiver) = oneshot::channel();
        self.requests.send((command, Some(sender))).ok()?;
        receiver.await.ok()
    }

    pub async fn run(
        &self,
        name: &str,
        lease: Duration,
        retry: Duration,
        section: impl Future<Output = ()>,
    ) -> Option<()> {
        let mutex = self
            .names
            .lock()
            .ok()?
            .entry(name.to_owned())
            .or_default()
            .clone();
        let turn = mutex.lock().await;
        let owner = fastrand::u64(..);
        loop {
            let mut set = redis::cmd("SET");
            set.arg(name)
                .arg(owner)
                .arg("NX")
                .arg("PX")
                .arg(lease.as_millis() as u64);
            if self.call(set).await? != Value::Nil {
                break;
            }
            tokio::time::sleep(retry).await;
        }
        section.await;
        let mut release = redis::cmd("EVALSHA");
        release.arg(&*self.release_hash).arg(1).arg(name).arg(owner);
        self.requests.send((release, None)).ok()?;
        drop(turn);
        let mut names = self.names.lock().ok()?;
        if Arc::strong_count(&mutex) == 2 {
            names.remove(name);
        }
        Some(())
    }

    /// Waits until the releases have been answered.
    pub async fn close(self) {
        self.call(redis::cmd("PING")).await;
    }
}

async fn send_all(connection: MultiplexedConnection, mut queue: mpsc::UnboundedReceiver<Request>) {
    let mut batch = Vec::new();
    while queue.recv_many(&mut batch, PIPELINE).await > 0 {
        let (mut pipeline, mut senders, mut connection) =
            (redis::pipe(), Vec::new(), connection.clone());
        for (command, sender) in batch.drain(..) {
            pipeline.add_command(command);
            senders.push(sender);
        }
        let mut sending = Box::pin(async move {
            let replies: Vec<Value> = pipeline
                .query_async(&mut connection)
                .await
                .unwrap_or_default();
            for (sender, reply) in senders.into_iter().zip(replies) {
                _ = sender.map(|sender| sender.send(reply));
            }
        });
        // The first poll queues the pipeline, which keeps the commands in order.
        if futures_util::poll!(&mut sending).is_pending() {
            tokio::spawn(sending);
        }
    }
}
