//! The service that `LockLayer` makes.

use std::fmt;
use std::sync::Arc;
use std::task::{self, Poll};

use axum::BoxError;
use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::TryFutureExt;
use http::request::Parts;
use http::{HeaderMap, Method};
use smallvec::SmallVec;
use tower::{Service, ServiceExt};

use super::context::Context;
use super::naming::{Naming, Sources, Value};
use super::params::is_unrouted;
use super::rejection::Hook;
use super::{Rejection, ResponseFuture};
use crate::api::Locks;
use crate::config::LeaseChoice;
use crate::engine::{Label, LockRequest};
use crate::kind::Kind;
use crate::name::unquote;
use crate::scope::{LayerTerms, Pass};

/// Each pass that fits a name costs a round trip, so no more than this are read.
const MAX_PASSES: usize = 64;

/// The service that [`LockLayer`](crate::LockLayer) makes.
#[derive(Clone, Debug)]
pub struct LockService<S> {
    pub(super) inner: S,
    pub(super) config: Arc<Config>,
}

/// What its layer has set.
#[derive(Clone, Debug)]
pub(super) struct Config {
    pub(super) locks: Locks,
    pub(super) namings: Vec<Naming>,
    pub(super) values: Vec<Value>,
    pub(super) label: Label,
    pub(super) kind: KindChoice,
    pub(super) lease: LeaseChoice,
    pub(super) methods: Option<Vec<Method>>,
    pub(super) terms: LayerTerms,
    pub(super) accepts_passes: bool,
    pub(super) hook: Option<Hook>,
}

type KindFn = dyn Fn(&Parts) -> Option<Kind> + Send + Sync;

#[derive(Clone)]
pub(super) enum KindChoice {
    Always(Kind),
    ByRequest(Arc<KindFn>),
}

impl fmt::Debug for KindChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Always(kind) => fmt::Debug::fmt(kind, f),
            Self::ByRequest(_) => f.write_str("ByRequest"),
        }
    }
}

macro_rules! inner_accessors {
    () => {
        /// The inner service.
        pub fn get_ref(&self) -> &S {
            &self.inner
        }

        /// The inner service, mutably.
        pub fn get_mut(&mut self) -> &mut S {
            &mut self.inner
        }

        /// Unwraps the inner service.
        pub fn into_inner(self) -> S {
            self.inner
        }
    };
}
pub(super) use inner_accessors;

impl<S> LockService<S> {
    inner_accessors!();
}

impl<S, ReqBody, ResBody> Service<http::Request<ReqBody>> for LockService<S>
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

    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), S::Error>> {
        if self.config.namings.is_empty() {
            self.inner.poll_ready(cx)
        } else {
            Poll::Ready(Ok(()))
        }
    }

    fn call(&mut self, request: http::Request<ReqBody>) -> Self::Future {
        let config = &*self.config;
        let passes = if config.accepts_passes {
            passes(request.headers())
        } else {
            Vec::new()
        };
        let hook = config.hook.clone();
        let (context, request) = Context::enter(&config.locks, config.terms, hook, passes, request);
        if config.namings.is_empty() {
            let call = self.inner.call(request);
            return ResponseFuture::new(context, || {
                call.map_ok(|response| response.map(Body::new))
            });
        }

        let (inner, config) = (self.inner.clone(), self.config.clone());
        let (mut parts, mut body) = request.into_parts();
        ResponseFuture::new(context.clone(), || async move {
            if let Err(rejection) = config.admit(&context, &mut parts, &mut body).await {
                return Ok(rejection.into_response());
            }
            let response = inner.oneshot(Request::from_parts(parts, body)).await?;
            Ok(response.map(Body::new))
        })
    }
}

impl Config {
    /// Takes the request's locks, if the layer locks for its method.
    async fn admit(
        &self,
        context: &Context,
        parts: &mut Parts,
        body: &mut Body,
    ) -> Result<(), Rejection> {
        if self
            .methods
            .as_ref()
            .is_some_and(|methods| !methods.contains(&parts.method))
        {
            return Ok(());
        }
        context.scope.set_before_handler(true);
        let mut whole = Bytes::new();
        if self.namings.iter().any(Naming::needs_body) {
            whole =
                Box::pin(context.read_whole(&parts.extensions, std::mem::take(body), None)).await?;
            *body = whole.clone().into();
        }
        let wanted = self.lock_request(parts, &whole)?;
        drop(whole);
        context.read_ahead(&parts.extensions).await?;
        context.lock(&wanted, |_| ()).await
    }

    fn lock_request(&self, parts: &mut Parts, body: &[u8]) -> Result<LockRequest, Rejection> {
        let mut sources = Sources {
            parts,
            body,
            values: &self.values,
            max_len: self.locks.max_name_len(),
        };
        let names: Result<SmallVec<_, 2>, _> = self
            .namings
            .iter()
            .map(|naming| naming.name(&mut sources))
            .collect();
        let names = names.map_err(|rejection| {
            if is_unrouted(parts) {
                Rejection::NoRoute
            } else {
                rejection
            }
        })?;
        let mut wanted = LockRequest::new(&self.locks.engine.settings, names, self.label.clone());
        wanted.lease = self.lease;
        wanted.set_kind(match &self.kind {
            KindChoice::Always(kind) => *kind,
            KindChoice::ByRequest(kind) => kind(parts).ok_or_else(|| {
                Rejection::BadName("no number of permits was found for the request".to_owned())
            })?,
        });
        Ok(wanted)
    }
}

fn passes(headers: &HeaderMap) -> Vec<String> {
    let values = headers
        .get_all(Pass::HEADER)
        .iter()
        .filter_map(|value| value.to_str().ok());
    let entries = values
        .flat_map(|value| unquote(value).split(','))
        .map(|entry| unquote(entry).to_ascii_lowercase());
    entries.take(MAX_PASSES).collect()
}
