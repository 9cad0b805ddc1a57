//! What an operator is told about a request that holds a lock or waits for one.

use axum::extract::MatchedPath;
use http::request::Parts;
use http::{HeaderName, HeaderValue, Method, Uri};

use crate::engine::RequestLabel;

static ID_HEADERS: [HeaderName; 3] = [
    HeaderName::from_static("x-request-id"),
    HeaderName::from_static("x-correlation-id"),
    HeaderName::from_static("traceparent"),
];
/// What a client has chosen is cut to this many characters.
const MAX_LEN: usize = 128;

/// Its parts are shared with the request, and become text only when somebody looks.
pub(super) struct Label {
    method: Method,
    /// The URI serves where the request has not been routed yet.
    route: Result<MatchedPath, Box<Uri>>,
    id: Option<HeaderValue>,
}

impl Label {
    pub(super) fn of(parts: &Parts) -> Self {
        let route = parts.extensions.get::<MatchedPath>().cloned();
        Self {
            method: parts.method.clone(),
            route: route.ok_or_else(|| Box::new(parts.uri.clone())),
            id: ID_HEADERS
                .iter()
                .find_map(|name| parts.headers.get(name))
                .cloned(),
        }
    }
}

impl RequestLabel for Label {
    fn route(&self) -> String {
        let route = match &self.route {
            Ok(route) => route.as_str(),
            Err(uri) => uri.path(),
        };
        format!("{:.MAX_LEN$} {route:.MAX_LEN$}", self.method.as_str())
    }

    fn id(&self) -> Option<String> {
        let id = String::from_utf8_lossy(self.id.as_ref()?.as_bytes());
        Some(format!("{id:.MAX_LEN$}"))
    }
}
