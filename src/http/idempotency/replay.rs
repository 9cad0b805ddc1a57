//! Making a response of a record.

use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::HeaderValue;
use http::header::RETRY_AFTER;

use super::fingerprint::Fingerprint;
use super::policy::Policy;
use super::record;
use crate::http::Rejection;

/// What is stored for one request. See [`IdempotencyLayer::look_up`](crate::IdempotencyLayer::look_up).
#[derive(Debug)]
pub enum RecordState {
    /// Nothing is stored, so the next request with this key runs the handler.
    Absent,
    /// The first request is still running.
    Running,
    /// The request has been handled, and a retry gets this response.
    Done(Response),
}

/// With a `fingerprint`, the record must be of a request with the same payload.
pub(super) fn replay(
    policy: &Policy,
    record: Bytes,
    fingerprint: Option<&Fingerprint>,
) -> Result<Response, Rejection> {
    let record = record::decode(record).ok_or_else(unreadable)?;
    if fingerprint.is_some_and(|fingerprint| !fingerprint.matches(&record.fingerprint)) {
        return Err(Rejection::KeyReused);
    }
    let mut response = match record.content {
        Some(content) => content.into_response(record.status),
        // A sender wants only the status, and would retry a refusal for days.
        None if policy.is_webhook() => record.status.into_response(),
        None => return Err(Rejection::NotReplayable(record.status)),
    };
    let headers = response.headers_mut();
    headers.insert("idempotent-replayed", HeaderValue::from_static("true"));
    // Another retry would only get this error again.
    if record.status.as_u16() >= 400 {
        headers.remove(RETRY_AFTER);
    }
    Ok(response)
}

pub(super) fn unreadable() -> Rejection {
    tracing::error!("an idempotency record is damaged, or was written by a later version");
    Rejection::UnreadableRecord
}
