//! What a handler under `IdempotencyLayer` can read and say.

use std::convert::Infallible;

use axum::extract::{FromRequestParts, OptionalFromRequestParts};
use axum::response::{IntoResponseParts, ResponseParts};
use http::request::Parts;

use crate::http::Rejection;
use crate::http::context::Context;

/// An extractor for a handler under [`IdempotencyLayer`](crate::IdempotencyLayer). It gives the request's
/// key, the id of its record, and a fencing token.
///
/// If a request may have no key, extract `Option<Idempotency>`. The value is also among the request's
/// extensions.
#[derive(Clone, Debug)]
pub struct Idempotency {
    pub(super) id: String,
    pub(super) key: String,
    pub(super) fence: i64,
}

impl Idempotency {
    /// The id of the request's record, to store under a unique constraint. It is 64 hexadecimal digits: a
    /// hash of the caller or the webhook's endpoint, the method, the path and the key.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The `Idempotency-Key`, unquoted, or the delivery's id. Other callers and other paths may use
    /// the same key for other work.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// A fencing token that is greater than that of every earlier run with this key.
    pub fn fence(&self) -> i64 {
        self.fence
    }
}

impl<S: Sync> FromRequestParts<S> for Idempotency {
    type Rejection = Rejection;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Rejection> {
        parts.extensions.get::<Self>().cloned().ok_or_else(|| {
            Context::miswired(
                &parts.extensions,
                "this handler extracts Idempotency, but no IdempotencyLayer has handled a key for this request: add an \
                 IdempotencyLayer, or extract Option<Idempotency> if a request may have no key",
            )
        })
    }
}

impl<S: Sync> OptionalFromRequestParts<S> for Idempotency {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Option<Self>, Infallible> {
        Ok(parts.extensions.get::<Self>().cloned())
    }
}

/// Add this to a response to keep it from being stored, so that a retry runs the handler again.
///
/// ```
/// use axum::{http::StatusCode, response::IntoResponse};
///
/// async fn pay() -> impl IntoResponse {
///     (StatusCode::SERVICE_UNAVAILABLE, axum_lock::DoNotRecord, "nothing was charged; try again")
/// }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct DoNotRecord;

impl IntoResponseParts for DoNotRecord {
    type Error = Infallible;

    fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Infallible> {
        parts.extensions_mut().insert(self);
        Ok(parts)
    }
}
