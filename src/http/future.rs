//! The response future, which supervises a request and sees it through if its client disconnects.

use std::fmt;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::response::{IntoResponse, Response};
use futures_util::future::{BoxFuture, FutureExt};
use tokio::sync::oneshot;
use tracing::{Instrument, Span};

use super::body;
use super::context::Late;
use crate::scope::{Scope, supervise};

/// The response future of [`LockService`](crate::LockService) and
/// [`IdempotencyService`](crate::IdempotencyService).
///
/// If it is dropped while the handler runs under a lock, the rest of it is spawned, so that the
/// lock is not freed in the middle of the work.
pub struct ResponseFuture<E: 'static> {
    rest: Option<BoxFuture<'static, Result<Response, E>>>,
    scope: Arc<Scope>,
    late: Option<Late>,
    /// The span in which it was polled, for the task that finishes it.
    span: Option<Span>,
}

/// The request's extensions may keep the scope alive, but must not keep its locks.
struct ReleaseOnDrop<'a>(&'a Scope);

impl Drop for ReleaseOnDrop<'_> {
    fn drop(&mut self) {
        self.0.remove_guards();
    }
}

impl<E: Send> ResponseFuture<E> {
    /// `work` is a closure so that its future is built in place, and not moved into the box.
    pub(super) fn new<F>(
        context: super::context::Context,
        work: impl FnOnce() -> F + Send + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Response, E>> + Send + 'static,
    {
        let super::context::Context {
            scope,
            upload,
            late,
            style,
        } = context;
        let outer = scope.clone();
        let rest = Box::pin(async move {
            let _release = ReleaseOnDrop(&scope);
            let response = {
                let work = pin!(scope.around(work()));
                match supervise(&scope.owner, || scope.must_stop(), work).await {
                    Ok(result) => result?,
                    Err(lost) => {
                        scope.set_before_handler(true);
                        lost.into_response()
                    }
                }
            };
            if let Some(upload) = upload {
                upload.stop_timing();
            }
            Ok(body::hold_until_end(&scope, style.apply(response)).await)
        });
        Self {
            rest: Some(rest),
            scope: outer,
            late,
            span: None,
        }
    }
}

impl<E> Future for ResponseFuture<E> {
    type Output = Result<Response, E>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        // Taken out, so that a panic drops it instead of leaving it to be spawned.
        let Some(mut rest) = self.rest.take() else {
            return Poll::Pending;
        };
        let polled = rest.as_mut().poll(cx);
        if polled.is_pending() {
            self.rest = Some(rest);
            self.span.get_or_insert_with(Span::current);
        }
        polled
    }
}

impl<E> Drop for ResponseFuture<E> {
    fn drop(&mut self) {
        let Some(rest) = self.rest.take() else { return };
        // If the handler is not to run, the channel closes and says that no response is coming.
        let sender = self.late.as_ref().map(|late| {
            let (sender, receiver) = oneshot::channel();
            *late.lock() = Some(receiver);
            sender
        });
        if self.scope.outlives_client() {
            let span = self.span.take().unwrap_or_else(Span::current);
            let rest = rest.map(|response| Some(sender?.send(response.ok()?)));
            self.scope.detach(rest.instrument(span));
        }
    }
}

impl<E> fmt::Debug for ResponseFuture<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
