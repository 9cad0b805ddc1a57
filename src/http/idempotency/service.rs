//! The life of a request: identify it, claim or replay, run it, record it.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::Duration;

use axum::BoxError;
use axum::body::Body;
use axum::extract::{DefaultBodyLimit, Request};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::header::RETRY_AFTER;
use http::{StatusCode, request, response};
use tower::{Service, ServiceExt};
use tracing::Instrument;

use super::fingerprint::Fingerprint;
use super::policy::Policy;
use super::record::{self, Content};
use super::replay::{replay, unreadable};
use super::{DoNotRecord, Idempotency};
use crate::api::Locks;
use crate::engine::Label;
use crate::error::Error;
use crate::http::context::{Context, Late};
use crate::http::lookahead::Lookahead;
use crate::http::params::is_unrouted;
use crate::http::rejection::{Hook, Refusal};
use crate::http::service::inner_accessors;
use crate::http::{Rejection, ResponseFuture, grpc};
use crate::scope::{Claim, Claimed, LayerTerms};

type FingerprintFn = dyn Fn(&request::Parts, &[u8]) -> Vec<u8> + Send + Sync;
type RuleFn = dyn Fn(&response::Parts) -> bool + Send + Sync;

/// The service that [`IdempotencyLayer`](crate::IdempotencyLayer) makes.
#[derive(Clone, Debug)]
pub struct IdempotencyService<S> {
    pub(super) inner: S,
    pub(super) config: Arc<Config>,
}

/// What its layer has set.
#[derive(Clone)]
pub(super) struct Config {
    pub(super) locks: Locks,
    pub(super) policy: Policy,
    pub(super) label: Label,
    pub(super) terms: LayerTerms,
    /// How long a duplicate waits for the first request.
    pub(super) wait: Duration,
    pub(super) keep: Duration,
    pub(super) key_optional: bool,
    pub(super) body_limit: Option<usize>,
    pub(super) response_limit: usize,
    pub(super) hook: Option<Hook>,
    pub(super) fingerprint: Option<Arc<FingerprintFn>>,
    pub(super) record_if: Option<Arc<RuleFn>>,
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("policy", &self.policy)
            .field("wait", &self.wait)
            .field("keep", &self.keep)
            .finish_non_exhaustive()
    }
}

impl<S> IdempotencyService<S> {
    inner_accessors!();
}

impl<S, ReqBody, ResBody> Service<http::Request<ReqBody>> for IdempotencyService<S>
where
    S: Service<Request, Response = Response<ResBody>, Future: Send, Error: Send>
        + Clone
        + Send
        + 'static,
    ReqBody: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    ResBody: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response;
    type Error = S::Error;
    type Future = ResponseFuture<S::Error>;

    /// The inner service is readied after the claim, and not at all for a replay.
    fn poll_ready(&mut self, _: &mut task::Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<ReqBody>) -> Self::Future {
        let (inner, config) = (self.inner.clone(), self.config.clone());
        let hook = config.hook.clone();
        let (context, request) =
            Context::enter(&config.locks, config.terms, hook, Vec::new(), request);
        ResponseFuture::new(context.clone(), || async move {
            context.scope.set_before_handler(true);
            let (mut request, run) = match config.admit(&context, request).await {
                Ok(Admitted::Run(request, run)) => (request, run),
                Ok(Admitted::Replay(response)) => return Ok(response),
                Err(rejection) => return Ok(rejection.into_response()),
            };
            context.scope.set_before_handler(false);
            let Some(run) = run else {
                return Ok(inner.oneshot(request).await?.map(Body::new));
            };
            let late = Late::default();
            request.extensions_mut().insert(Context {
                late: Some(late.clone()),
                ..context.clone()
            });
            let result = inner
                .oneshot(request)
                .await
                .map(|response| response.map(Body::new));
            let Some(late) = late.lock().take() else {
                let response = result?;
                return Ok(config.conclude(&context, run, response).await);
            };
            // A time-out has answered in place of the handler, which is still running or never ran.
            let scope = context.scope.clone();
            let conclusion = async move {
                if let Ok(response) = late.await {
                    tokio::select! {
                        biased;
                        _ = config.conclude(&context, run, response) => {}
                        () = context.scope.stopped() => {}
                    }
                }
            };
            scope.detach(conclusion.in_current_span());
            result
        })
    }
}

#[allow(
    clippy::large_enum_variant,
    reason = "it is matched as soon as it is made"
)]
enum Admitted {
    /// Without a claim if the request has no key and needs none.
    Run(Request, Option<(Claim, Fingerprint)>),
    Replay(Response),
}

impl Config {
    async fn admit(&self, context: &Context, mut request: Request) -> Result<Admitted, Rejection> {
        if let Some(limit) = self.body_limit {
            DefaultBodyLimit::max(limit).apply(&mut request);
        }
        let (mut parts, body) = request.into_parts();
        match self.policy.applies(&parts, self.key_optional) {
            Ok(true) => {}
            Ok(false) => return Ok(Admitted::Run(Request::from_parts(parts, body), None)),
            Err(_) if is_unrouted(&mut parts) => return Err(Rejection::NoRoute),
            Err(rejection) => return Err(rejection),
        }
        let body = context
            .read_whole(&parts.extensions, body, self.body_limit)
            .await?;
        let Some(identity) = self.policy.identify(&parts, &body)? else {
            return Ok(Admitted::Run(Request::from_parts(parts, body.into()), None));
        };
        let custom = self
            .fingerprint
            .as_ref()
            .map(|custom| custom(&parts, &body));
        let fingerprint = self.policy.fingerprint(&parts, &body, custom.as_deref());
        if self.policy.is_webhook() {
            context.scope.persist();
        }
        match context
            .scope
            .claim(&identity.id, self.wait, self.label.clone())
            .await
        {
            Ok(Claimed::First(claim)) => {
                parts.extensions.insert(Idempotency {
                    id: identity.id,
                    key: identity.key,
                    fence: claim.fence(),
                });
                Ok(Admitted::Run(
                    Request::from_parts(parts, body.into()),
                    Some((claim, fingerprint)),
                ))
            }
            Ok(Claimed::Recorded(record)) => {
                replay(&self.policy, record, Some(&fingerprint)).map(Admitted::Replay)
            }
            Err(Error::Busy) => Err(Rejection::InProgress),
            Err(Error::NotALock) => Err(unreadable()),
            Err(error) => Err(error.into()),
        }
    }

    /// Whether to record a response. `status` is its own, or the HTTP twin of its gRPC status.
    fn records(&self, context: &Context, parts: &mut response::Parts, status: StatusCode) -> bool {
        // A handler that extracts a `Result` of `Locked` starts unseen, and only its success shows that.
        let is_refusal = context.scope.is_before_handler()
            && (status.as_u16() >= 400 || parts.extensions.get::<Refusal>().is_some());
        if is_refusal || parts.extensions.get::<DoNotRecord>().is_some() {
            return false;
        }
        let Some(rule) = &self.record_if else {
            return self.policy.records(status);
        };
        let sent = std::mem::replace(&mut parts.status, status);
        let records = rule(parts);
        parts.status = sent;
        records
    }

    async fn conclude(
        &self,
        context: &Context,
        (claim, fingerprint): (Claim, Fingerprint),
        response: Response,
    ) -> Response {
        // A lock error that the handler returned is replayed as its client first saw it.
        let (mut parts, body) = context.style.apply(response).into_parts();
        let status = if grpc::is_grpc(&parts.headers) {
            grpc::http_status(&parts.headers)
        } else {
            Some(parts.status)
        };
        if status.is_some_and(|status| !self.records(context, &mut parts, status)) {
            // The client may retry at once, and must not be refused because of this claim.
            claim.release().await;
            return Response::from_parts(parts, body);
        }
        if parts.extensions.get::<Refusal>().is_some() {
            parts.headers.remove(RETRY_AFTER);
        }
        // The work is done, whatever becomes of the body or of this future.
        let brief = if self.policy.is_webhook() {
            // Release 0.1.0 would replay one that has a second hash as a 410, which a sender retries.
            record::encode(&Fingerprint::default(), parts.status, None)
        } else {
            record::encode(&fingerprint, parts.status, None)
        };
        let done = claim.done(brief, self.keep);
        let mut body = Lookahead::new(body);
        poll_fn(|cx| body.poll_fill(cx, self.response_limit)).await;
        if status.is_none() {
            let trailers = body.whole().and_then(|(_, trailers)| trailers);
            let status = trailers.and_then(grpc::http_status).unwrap_or(parts.status);
            if !self.records(context, &mut parts, status) {
                done.retract().await;
                return Response::from_parts(parts, Body::new(body));
            }
        }
        let mut record = None;
        if let Some((data, trailers)) = body
            .whole()
            .filter(|(data, _)| data.len() <= self.response_limit)
        {
            let content = Content {
                headers: &parts.headers,
                trailers,
                body: data,
            };
            record = Some(record::encode(&fingerprint, parts.status, Some(content)));
        }
        // If Redis fails now, the client is better served by the answer than by a 503.
        let _tolerant = context.scope.tolerate_loss();
        _ = done.store(record).await;
        Response::from_parts(parts, Body::new(body))
    }
}
