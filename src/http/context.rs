//! What a layer leaves in a request for the layers and extractors within it.

use std::sync::Arc;

use axum::BoxError;
use axum::body::Body;
use axum::extract::Request;
use bytes::Bytes;
use http::Extensions;
use http_body::Body as _;

use super::Rejection;
use super::upload::Upload;
use crate::lock::{Locks, Order, Scope, ScopeTerms};

/// It travels in the request rather than in the task, so a request that a handler makes up and
/// sends through a router is a new owner.
#[derive(Clone)]
pub(super) struct Context {
    pub(super) scope: Arc<Scope>,
    pub(super) upload: Option<Upload>,
}

impl Context {
    pub(super) fn enter<B>(
        locks: &Locks,
        terms: ScopeTerms,
        passes: Vec<String>,
        request: http::Request<B>,
    ) -> (Self, Request)
    where
        B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let mut request = request.map(Body::new);
        let (parent, mut upload) = request
            .extensions()
            .get::<Self>()
            .cloned()
            .map(|outer| (outer.scope, outer.upload))
            .unzip();
        let scope = Scope::new(locks, parent, terms, passes);
        if upload.is_none() && !request.body().is_end_stream() {
            let shared = Upload::new(std::mem::take(request.body_mut()), scope.owner.clone());
            *request.body_mut() = Body::new(shared.clone());
            upload = Some(Some(shared));
        }
        let context = Self { scope, upload: upload.flatten() };
        request.extensions_mut().insert(context.clone());
        (context, request)
    }

    pub(super) fn of(extensions: &Extensions) -> Result<Self, Rejection> {
        extensions.get::<Self>().cloned().ok_or_else(|| {
            Rejection::wiring("this handler needs a LockLayer above it: add .layer(LockLayer::scope(&locks)) after its route")
        })
    }

    pub(super) async fn read_ahead(&self) -> Result<(), Rejection> {
        match &self.upload {
            Some(upload) => upload.read_ahead().await,
            None => Ok(()),
        }
    }

    /// Takes locks that stay held until the response ends.
    pub(super) async fn lock(&self, order: &Order) -> Result<(), Rejection> {
        self.read_ahead().await?;
        Ok(self.scope.lock(order).await?)
    }
}
