//! A response's body, which keeps the request's locks for as long as it is being produced.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all};
use http_body::{Frame, SizeHint};

use super::grpc::{self, Code};
use super::lookahead::Lookahead;
use crate::error::Error;
use crate::scope::{Guard, Guards, Scope};

/// How much of a body is read to find out whether it is already complete.
const LOOKAHEAD: usize = 64 * 1024;

/// Frees the scope's locks now if the response is complete, and otherwise when its body ends.
pub(super) async fn hold_until_end(scope: &Arc<Scope>, mut response: Response) -> Response {
    let guards = scope.remove_guards();
    // A body that is still to be produced may take locks of its own, so the outermost layer watches
    // it even if nothing is held yet. One of a known size is taken to be there already.
    let is_streamed = http_body::Body::size_hint(response.body())
        .exact()
        .is_none();
    let must_watch =
        !guards.is_empty() || (scope.is_outermost() && (is_streamed || scope.owner.is_holding()));
    if !must_watch {
        return response;
    }
    let mut body = Lookahead::new(std::mem::take(response.body_mut()));
    // This is still the handler's last poll, so a response that is complete stands after a loss too.
    _ = poll_fn(|cx| Poll::Ready(scope.during(|| body.poll_fill(cx, LOOKAHEAD)))).await;
    if !body.is_drained() {
        let is_grpc = grpc::is_grpc(response.headers());
        let watched = scope.clone();
        let stopped = Box::pin(async move { watched.stopped().await });
        return response.map(|_| {
            Body::new(HeldBody {
                body,
                is_grpc,
                guards,
                scope: scope.clone(),
                stopped,
                releasing: None,
            })
        });
    }
    if let Some(releasing) = release(scope, guards) {
        // The response is finished, and a slow release must not turn it into a 503.
        let _tolerant = scope.tolerate_loss();
        releasing.await;
    }
    if http_body::Body::is_end_stream(&body) {
        response
    } else {
        response.map(|_| Body::new(body))
    }
}

/// A client that is never made to wait must not find its own last request's lock still there.
fn release(scope: &Scope, guards: Guards) -> Option<BoxFuture<'static, ()>> {
    (!guards.is_empty() && scope.never_waits()).then(|| {
        Box::pin(async { drop(join_all(guards.into_iter().map(Guard::release)).await) })
            as BoxFuture<'_, ()>
    })
}

struct HeldBody {
    /// Declared first, so that it is dropped before the locks are freed.
    body: Lookahead,
    is_grpc: bool,
    guards: Guards,
    scope: Arc<Scope>,
    stopped: BoxFuture<'static, ()>,
    releasing: Option<BoxFuture<'static, ()>>,
}

impl http_body::Body for HeldBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let this = self.get_mut();
        if !this.body.is_drained() {
            if this.scope.must_stop() || this.stopped.as_mut().poll(cx).is_ready() {
                if this.is_grpc {
                    let message = Error::Lost.to_string();
                    this.body
                        .end_with(grpc::trailers(Code::Unavailable, &message));
                } else {
                    this.body.cut(Error::Lost);
                }
            }
            ready!(this.scope.during(|| this.body.poll_fill(cx, 0)));
            if this.body.is_drained() {
                this.releasing = release(&this.scope, std::mem::take(&mut this.guards));
            }
        }
        if let Some(releasing) = &mut this.releasing {
            ready!(releasing.as_mut().poll(cx));
            this.releasing = None;
        }
        Pin::new(&mut this.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.releasing.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
