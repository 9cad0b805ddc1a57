//! The media types whose bodies the crate treats specially.

use http::HeaderMap;
use http::header::CONTENT_TYPE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum MediaType {
    Json,
    Form,
    Multipart,
    Grpc,
    /// Messages that are sent one by one, such as lines of JSON.
    Messages,
    Other,
}

impl MediaType {
    pub(super) fn of(headers: &HeaderMap) -> Self {
        let value = headers.get(CONTENT_TYPE).map(|value| value.to_str());
        let Some(Ok(value)) = value else {
            return Self::Other;
        };
        let essence = value.split(';').next().unwrap_or_default().trim();
        let (name, suffix) = essence.split_once('+').unwrap_or((essence, ""));
        let is = |other: &str| name.eq_ignore_ascii_case(other);
        let messages = [
            "application/connect",
            "application/json-seq",
            "application/jsonl",
            "application/x-ndjson",
            "text/event-stream",
        ];
        if is("application/json") {
            Self::Json
        } else if is("application/grpc") {
            Self::Grpc
        } else if is("application/x-www-form-urlencoded") {
            Self::Form
        } else if is("multipart/form-data") {
            Self::Multipart
        } else if messages.into_iter().any(is) {
            Self::Messages
        } else if suffix.eq_ignore_ascii_case("json") {
            Self::Json
        } else {
            Self::Other
        }
    }
}
