//! What a layer leaves in a request for the layers and extractors within it.

use std::sync::Arc;

use axum::BoxError;
use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use bytes::Bytes;
use http::Extensions;
use http_body::Body as _;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::Rejection;
use super::grpc;
use super::label::Label;
use super::rejection::{Hook, RejectionStyle};
use super::upload::{Upload, extractors_limit};
use crate::api::Locks;
use crate::engine::LockRequest;
use crate::scope::{Guard, LayerTerms, Scope};

/// tonic's default limit on a message, and the message's prefix.
const GRPC_BODY_LIMIT: usize = (4 << 20) + 5;
const AXUM_BODY_LIMIT: usize = 2 << 20;

/// It travels in the request rather than in the task, so a request that a handler makes up and
/// sends through a router is a new owner.
#[derive(Clone)]
pub(super) struct Context {
    pub(super) scope: Arc<Scope>,
    pub(super) upload: Option<Upload>,
    /// Set if an `IdempotencyLayer` further out wants a response that nobody else will get.
    pub(super) late: Option<Late>,
    pub(super) style: RejectionStyle,
}

/// Where the response of a handler that was detached will arrive.
pub(super) type Late = Arc<Mutex<Option<oneshot::Receiver<Response>>>>;

impl Context {
    pub(super) fn enter<B>(
        locks: &Locks,
        terms: LayerTerms,
        hook: Option<Hook>,
        passes: Vec<String>,
        request: http::Request<B>,
    ) -> (Self, Request)
    where
        B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let (mut parts, mut body) = request.map(Body::new).into_parts();
        let (parent, mut upload, late, outer_hook) = match parts.extensions.get::<Self>().cloned() {
            Some(outer) => (
                Some(outer.scope.innermost()),
                outer.upload,
                outer.late,
                outer.style.hook,
            ),
            None => (None, None, None, None),
        };
        locks.fleet.start(&locks.engine);
        let scope = Scope::for_layer(&locks.engine, parent, terms, passes, || {
            Arc::new(Label::of(&parts))
        });
        if upload.is_none() && !body.is_end_stream() {
            let shared = Upload::new(
                &parts,
                body,
                scope.owner.clone(),
                locks.body_budget.charge(),
            );
            body = Body::new(upload.insert(shared).clone());
        }
        let context = Self {
            scope,
            upload,
            late,
            style: RejectionStyle {
                hook: hook.or(outer_hook),
                is_grpc: grpc::is_grpc(&parts.headers),
            },
        };
        parts.extensions.insert(context.clone());
        (context, Request::from_parts(parts, body))
    }

    pub(super) fn of(extensions: &Extensions) -> Result<Self, Rejection> {
        extensions.get::<Self>().cloned().ok_or_else(|| {
            Rejection::wiring(extensions, "this handler needs a LockLayer above it: add .layer(LockLayer::scope(&locks)) after its route")
        })
    }

    /// The rejection of an extractor that lacks its layer.
    pub(super) fn miswired(extensions: &Extensions, fix: &str) -> Rejection {
        if let Some(context) = extensions.get::<Self>() {
            context.scope.set_before_handler(true);
        }
        Rejection::wiring(extensions, fix)
    }

    pub(super) async fn read_ahead(&self, extensions: &Extensions) -> Result<(), Rejection> {
        match &self.upload {
            Some(upload) => upload.read_ahead(extensions).await,
            None => Ok(()),
        }
    }

    /// Reads the whole body, under `limit` or else the limit that the handler's extractors have.
    pub(super) async fn read_whole(
        &self,
        extensions: &Extensions,
        body: Body,
        limit: Option<usize>,
    ) -> Result<Bytes, Rejection> {
        let Some(upload) = &self.upload else {
            return Ok(Bytes::new());
        };
        let limit = limit.unwrap_or_else(|| match extractors_limit(extensions) {
            AXUM_BODY_LIMIT if self.style.is_grpc => GRPC_BODY_LIMIT,
            limit => limit,
        });
        upload.read_whole(body, limit).await
    }

    /// Takes locks that stay held until the response ends, and lets the request through. Returns what
    /// `look` makes of them.
    pub(super) async fn lock<T>(
        &self,
        wanted: &LockRequest,
        look: fn(&Guard) -> T,
    ) -> Result<T, Rejection> {
        let seen = self.scope.take_and_keep(wanted, look).await?;
        self.scope.set_before_handler(false);
        Ok(seen)
    }
}
