//! gRPC's statuses. Each has an HTTP twin, so that one set of rules serves both protocols.

use axum::response::Response;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::media::MediaType;

const STATUS: &str = "grpc-status";
/// What the protocol has escaped in a message, besides all that is not ASCII.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

/// The codes that the crate itself answers with.
#[derive(Clone, Copy)]
pub(super) enum Code {
    InvalidArgument = 3,
    DeadlineExceeded = 4,
    ResourceExhausted = 8,
    FailedPrecondition = 9,
    Aborted = 10,
    Unimplemented = 12,
    Internal = 13,
    Unavailable = 14,
    Unauthenticated = 16,
}

/// The HTTP twin of each code, as `google.rpc.Code` gives it.
const TWINS: [u16; 17] = [
    200, 499, 500, 400, 504, 404, 409, 403, 429, 400, 409, 400, 501, 500, 503, 500, 401,
];

impl Code {
    /// The code for a refusal with this status.
    pub(super) fn of(status: StatusCode) -> Self {
        match status.as_u16() {
            400 | 422 => Self::InvalidArgument,
            401 => Self::Unauthenticated,
            404 => Self::Unimplemented,
            408 => Self::DeadlineExceeded,
            409 => Self::Aborted,
            410 => Self::FailedPrecondition,
            413 | 429 => Self::ResourceExhausted,
            503 => Self::Unavailable,
            _ => Self::Internal,
        }
    }
}

/// Follows a request's body up to the end of its first message.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct FirstMessage {
    /// A flag, and the message's length.
    prefix: [u8; 5],
    seen: usize,
}

impl FirstMessage {
    /// Takes the body's next bytes, and returns whether the message is complete with them.
    pub(super) fn ends_with(&mut self, data: &[u8]) -> bool {
        for (slot, byte) in self.prefix.iter_mut().skip(self.seen).zip(data) {
            *slot = *byte;
        }
        self.seen = self.seen.saturating_add(data.len());
        let [_, length @ ..] = self.prefix;
        self.seen.checked_sub(self.prefix.len()) >= Some(u32::from_be_bytes(length) as usize)
    }
}

pub(super) fn is_grpc(headers: &HeaderMap) -> bool {
    MediaType::of(headers) == MediaType::Grpc
}

/// The fields that end a call.
pub(super) fn trailers(code: Code, message: &str) -> HeaderMap {
    let mut fields = HeaderMap::new();
    fields.insert(STATUS, (code as u16).into());
    if let Ok(message) = utf8_percent_encode(message, ESCAPED).to_string().try_into() {
        fields.insert("grpc-message", message);
    }
    fields
}

/// A response that has no message, and so has its trailers as its headers.
pub(super) fn response(mut trailers: HeaderMap) -> Response {
    trailers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    let mut response = Response::default();
    *response.headers_mut() = trailers;
    response
}

/// The HTTP twin of the status in these headers or trailers, if they have one.
pub(super) fn http_status(fields: &HeaderMap) -> Option<StatusCode> {
    let code: usize = fields.get(STATUS)?.to_str().ok()?.parse().ok()?;
    StatusCode::from_u16(*TWINS.get(code).unwrap_or(&500)).ok()
}
