//! The task that keeps one master connected: it connects, serves until something breaks, hands back
//! what is unanswered, and connects again.
//!
//! The writers and the monitor all run in this one task. So when a connection ends, nothing that it
//! learned can still arrive and be taken for the next one's.

use std::convert::Infallible;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::time::sleep;

use super::handshake;
use super::monitor::Monitor;
use super::server::{Dispatcher, Link, Server};
use super::writer::Writer;
use crate::backoff::Backoff;
use crate::error::ConnectError;
use crate::store::Failure;
use crate::store::redis::protocol::layout::Layout;
use crate::store::redis::safety::write_gate::RECONNECT_LIMIT;

/// The longest pause after an error that somebody has to fix, such as a wrong password.
const LASTING_ERROR_LIMIT: Duration = Duration::from_secs(1);
/// A connection that has lasted this long was no failure, so the pauses start again from the least.
const STABLE_AFTER: Duration = Duration::from_secs(2);

pub(super) struct Keeper {
    pub(super) server: Arc<Server>,
    pub(super) dispatcher: Weak<dyn Dispatcher>,
    pub(super) locks: Writer,
    /// For large records, on a connection that is opened for the first of them.
    pub(super) bulk: Writer,
}

impl Keeper {
    pub(super) async fn run(mut self) {
        let server = self.server.clone();
        tokio::select! {
            biased;
            () = server.retired.notified() => {}
            never = self.stay_connected() => match never {},
        }
        self.locks.close();
        self.bulk.close();
        self.disconnect(ConnectError::transient("the master has changed"));
    }

    async fn stay_connected(&mut self) -> Infallible {
        let server = self.server.clone();
        let mut backoff = Backoff::default();
        let mut logged = None;
        loop {
            let error = match handshake::connect(&server).await {
                Ok((link, layout)) => {
                    server.has_slots.store(layout != Layout::Whole, SeqCst);
                    if logged.take().is_some() {
                        tracing::info!(server = %server.endpoint, "reconnected to Redis");
                    }
                    let dialled = link.dialled;
                    let error = self.serve(link, layout).await;
                    if dialled.elapsed() > STABLE_AFTER {
                        backoff = Backoff::default();
                    }
                    error
                }
                Err(error) => {
                    server.is_refusing.store(true, SeqCst);
                    error
                }
            };
            if logged.as_ref() != Some(&error.cause) {
                tracing::warn!(%error, "no connection to Redis");
                logged = Some(error.cause.clone());
            }
            let limit = if error.is_transient() {
                RECONNECT_LIMIT
            } else {
                LASTING_ERROR_LIMIT
            };
            self.disconnect(error);
            sleep(backoff.next(limit)).await;
        }
    }

    /// Returns when the main connection can no longer be used.
    async fn serve(&mut self, link: Link, layout: Layout) -> ConnectError {
        let server = &*self.server;
        let monitor = Monitor {
            server,
            main: link.connection.clone(),
            layout,
        };
        // In a set, so that they are polled when they are woken and not at every batch.
        let mut background: FuturesUnordered<_> = [
            monitor.run().boxed(),
            until_closed(server, &link).boxed(),
            serve_bulk(server, &mut self.bulk, layout)
                .map(|never| match never {})
                .boxed(),
        ]
        .into_iter()
        .collect();
        tokio::select! {
            biased;
            error = self.locks.serve(&link.connection, layout) => error,
            Some(error) = background.next() => error,
        }
    }

    fn disconnect(&mut self, error: ConnectError) {
        let (server, cause) = (&self.server, error.cause.clone());
        server.standing.lock().disconnect(error);
        *server.connection.lock() = None;
        server.context.changed.notify_waiters();
        server.context.survey_now.notify_waiters();
        self.locks.fail_all(&cause);
        self.bulk.fail_all(&cause);
        let backlog = std::mem::take(&mut *server.backlog.lock());
        if let Some(dispatcher) = self.dispatcher.upgrade() {
            for call in backlog.into_calls() {
                dispatcher.finish(call, Err(Failure::NotSent(cause.clone())));
            }
        }
    }
}

async fn until_closed(server: &Server, link: &Link) -> ConnectError {
    link.closed.notified().await;
    ConnectError::transient(format_args!("{} closed the connection", server.endpoint))
}

/// Whatever goes wrong here costs only the large records that were on their way.
async fn serve_bulk(server: &Server, writer: &mut Writer, layout: Layout) -> Infallible {
    loop {
        writer.wait_for_work().await;
        let error = match server.dial_again().await {
            Ok(link) => tokio::select! {
                biased;
                error = writer.serve(&link.connection, layout) => error,
                error = until_closed(server, &link) => error,
            },
            Err(error) => error,
        };
        tracing::debug!(%error, "no connection for large records");
        writer.fail_all(&error.cause);
    }
}
