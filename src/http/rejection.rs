//! Why the crate answered instead of the handler.

use std::fmt;
use std::sync::Arc;

use axum::extract::MatchedPath;
use axum::response::{IntoResponse, Response};
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{Extensions, HeaderValue, StatusCode};

use super::grpc::{self, Code};
use crate::api::OnceError;
use crate::error::Error;

pub(super) const PROBLEM_JSON: HeaderValue = HeaderValue::from_static("application/problem+json");

/// Why a layer or an extractor refused a request.
///
/// Its [response](crate::guide::locks#responses) is JSON in the format of RFC 9457 with a
/// [`code`](Self::code), or a gRPC status for a gRPC call. It never shows Redis's errors, its addresses or a
/// lock's holders. To answer in your own format, use
/// [`LockLayer::on_rejection`](crate::LockLayer::on_rejection).
///
/// With the feature `tonic`, it converts to `tonic::Status`, and so does [`Error`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Rejection {
    /// The lock was not taken, or was lost.
    Lock(Error),
    /// A value in the lock's name is missing, empty, ambiguous or too long. The text says which.
    BadName(String),
    /// The application has a mistake, such as a missing layer. The text says how to fix it.
    Wiring(String),
    /// No route matched the request.
    NoRoute,
    /// The client stopped sending the request's body, or sent it too slowly.
    BodyStalled,
    /// The request's body is over the limit.
    BodyTooLarge,
    /// The bodies of other requests have used up the [budget](crate::Builder::body_budget).
    Overloaded,
    /// The request's body could not be read.
    BodyBroken,
    /// The idempotency key or the delivery's id is absent or malformed.
    BadKey(String),
    /// The request has an idempotency key, but the layer's closure did not find its caller.
    NoCaller,
    /// The idempotency key was used before, with another payload.
    KeyReused,
    /// The first request with this key is still running.
    InProgress,
    /// The first request with this key ended with this status, but its response could not be kept.
    NotReplayable(StatusCode),
    /// The stored record cannot be read. The handler is not run again.
    UnreadableRecord,
    /// The webhook's signature is absent, malformed, stale or wrong.
    BadSignature(String),
}

impl Rejection {
    /// The response's status.
    pub fn status(&self) -> StatusCode {
        self.classify().0
    }

    /// A stable word for the cause, such as `busy` or `unavailable`.
    pub fn code(&self) -> &'static str {
        self.classify().1
    }

    fn classify(&self) -> (StatusCode, &'static str) {
        match self {
            Self::Lock(Error::Busy) => (StatusCode::CONFLICT, "busy"),
            Self::Lock(Error::Unavailable(_)) => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
            Self::Lock(Error::NoPermit) => (StatusCode::TOO_MANY_REQUESTS, "no_permit"),
            Self::Lock(Error::NoResult(_)) => (StatusCode::INTERNAL_SERVER_ERROR, "no_result"),
            Self::Lock(Error::Lost) => (StatusCode::SERVICE_UNAVAILABLE, "lost"),
            Self::Lock(Error::ShuttingDown) => (StatusCode::SERVICE_UNAVAILABLE, "shutting_down"),
            Self::Lock(Error::TooManyWaiters) => {
                (StatusCode::TOO_MANY_REQUESTS, "too_many_waiters")
            }
            Self::Lock(
                Error::TooManyNames(_)
                | Error::NameTooLong(_)
                | Error::EmptyName
                | Error::ReservedName,
            )
            | Self::BadName(_) => (StatusCode::BAD_REQUEST, "bad_name"),
            Self::Lock(Error::NotALock) => (StatusCode::INTERNAL_SERVER_ERROR, "not_a_lock"),
            Self::Lock(Error::Upgrade | Error::SelfBlocked { .. } | Error::Unsupported(_))
            | Self::Wiring(_) => (StatusCode::INTERNAL_SERVER_ERROR, "wiring"),
            Self::NoRoute => (StatusCode::NOT_FOUND, "no_route"),
            Self::BodyStalled => (StatusCode::REQUEST_TIMEOUT, "body_stalled"),
            Self::BodyTooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "body_too_large"),
            Self::Overloaded => (StatusCode::SERVICE_UNAVAILABLE, "overloaded"),
            Self::BodyBroken => (StatusCode::BAD_REQUEST, "body_broken"),
            Self::BadKey(_) => (StatusCode::BAD_REQUEST, "bad_key"),
            Self::NoCaller => (StatusCode::BAD_REQUEST, "no_caller"),
            Self::KeyReused => (StatusCode::UNPROCESSABLE_ENTITY, "key_reused"),
            Self::InProgress => (StatusCode::CONFLICT, "in_progress"),
            Self::NotReplayable(_) => (StatusCode::GONE, "not_replayable"),
            Self::UnreadableRecord => (StatusCode::INTERNAL_SERVER_ERROR, "unreadable_record"),
            Self::BadSignature(_) => (StatusCode::UNAUTHORIZED, "bad_signature"),
        }
    }

    /// The body of its response.
    pub(super) fn problem(&self) -> String {
        let (status, code) = self.classify();
        let problem = serde_json::json!({
            "type": "about:blank",
            "title": status.canonical_reason(),
            "status": status.as_u16(),
            "detail": self.to_string(),
            "code": code,
        });
        problem.to_string()
    }

    /// Logs the mistake, since the client who sees the 500 cannot fix it.
    pub(super) fn wiring(request: &Extensions, fix: impl Into<String>) -> Self {
        let fix = fix.into();
        tracing::error!(
            route = request.get::<MatchedPath>().map(MatchedPath::as_str),
            "{fix}"
        );
        Self::Wiring(fix)
    }
}

impl From<Error> for Rejection {
    fn from(error: Error) -> Self {
        Self::Lock(error)
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            // The call sites are in the log, since they are no business of the client's.
            Self::Lock(Error::SelfBlocked { .. }) => f.write_str(
                "the request waited for a lock that one of its own guards holds: take the outer one \
                 with `.run(..)`, or the inner one with `guard.owner().lock(..)`",
            ),
            Self::Lock(error) => error.fmt(f),
            Self::BadName(text)
            | Self::Wiring(text)
            | Self::BadKey(text)
            | Self::BadSignature(text) => f.write_str(text),
            Self::NoRoute => f.write_str("no route matches the request"),
            Self::BodyStalled => f.write_str("the request body stalled"),
            Self::BodyTooLarge => f.write_str("the request body is over the limit"),
            Self::Overloaded => f.write_str("the server has no room for the request body at the moment"),
            Self::BodyBroken => f.write_str("the request body could not be read"),
            Self::NoCaller => f.write_str("the caller is not identified"),
            Self::KeyReused => f.write_str("this Idempotency-Key was used with another payload"),
            Self::InProgress => f.write_str("the first request with this key is still running"),
            Self::NotReplayable(status) => write!(
                f,
                "this request was already handled, with status {}, but its response was too large or incomplete to keep",
                status.as_u16()
            ),
            Self::UnreadableRecord => {
                f.write_str("this request was already handled, but its record cannot be read")
            }
        }
    }
}

impl std::error::Error for Rejection {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Lock(error) => error.source(),
            _ => None,
        }
    }
}

/// Marks a response as the crate's own. It has the rejection until a [`RejectionStyle`] has replaced the body.
#[derive(Clone)]
pub(super) struct Refusal(Option<Rejection>);

impl IntoResponse for Rejection {
    fn into_response(self) -> Response {
        let status = self.status();
        let mut response = (status, [(CONTENT_TYPE, PROBLEM_JSON)], self.problem()).into_response();
        if matches!(status.as_u16(), 409 | 429 | 503) {
            response
                .headers_mut()
                .insert(RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response.extensions_mut().insert(Refusal(Some(self)));
        response
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        Rejection::Lock(self).into_response()
    }
}

impl<E: IntoResponse> IntoResponse for OnceError<E> {
    fn into_response(self) -> Response {
        match self {
            Self::Work(error) => error.into_response(),
            Self::Lock(error) => error.into_response(),
        }
    }
}

/// Replaces the responses made from rejections.
#[derive(Clone)]
pub(super) struct Hook(Arc<dyn Fn(Rejection) -> Response + Send + Sync>);

impl Hook {
    pub(super) fn new<R: IntoResponse>(
        hook: impl Fn(Rejection) -> R + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(move |rejection| hook(rejection).into_response()))
    }
}

/// How a request's rejections are answered.
#[derive(Clone)]
pub(super) struct RejectionStyle {
    /// That of the innermost layer which has one.
    pub(super) hook: Option<Hook>,
    pub(super) is_grpc: bool,
}

impl RejectionStyle {
    /// Leaves any response but a rejection's as it is.
    pub(super) fn apply(&self, mut response: Response) -> Response {
        if self.hook.is_none() && !self.is_grpc {
            return response;
        }
        let refusal = response.extensions_mut().get_mut::<Refusal>();
        let Some(rejection) = refusal.and_then(|refusal| refusal.0.take()) else {
            return response;
        };
        // The handler may have added `DoNotRecord`.
        let extensions = std::mem::take(response.extensions_mut());
        if let Some(hook) = &self.hook {
            let retry_after = response.headers_mut().remove(RETRY_AFTER);
            response = hook.0(rejection.clone());
            if let Some(retry_after) =
                retry_after.filter(|_| response.status() == rejection.status())
            {
                response
                    .headers_mut()
                    .entry(RETRY_AFTER)
                    .or_insert(retry_after);
            }
        }
        // A hook that was written for the application's HTTP routes is of no use to a gRPC client.
        if self.is_grpc && !grpc::is_grpc(response.headers()) {
            let code = Code::of(rejection.status());
            response = grpc::response(grpc::trailers(code, &rejection.to_string()));
        }
        response.extensions_mut().extend(extensions);
        response
    }
}

impl fmt::Debug for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Hook")
    }
}
