//! Reading a delivery's headers, body and time.

use std::borrow::Cow;
use std::fmt;
use std::time::{Duration, SystemTime};

use axum::BoxError;
use axum::extract::OriginalUri;
use http::Uri;
use http::request::Parts;
use serde_json::value::RawValue;

use crate::http::json;

/// A request that is not verified yet, as [`Sender::from_fn`](super::Sender::from_fn) shows it.
pub struct Delivery<'a> {
    pub(super) parts: &'a Parts,
    pub(super) body: &'a [u8],
    pub(super) now: SystemTime,
    /// How the sender's headers start, and another way in which it may spell that.
    pub(super) alias: Option<(&'static str, &'static str)>,
}

impl<'a> Delivery<'a> {
    /// The method, URI, headers and extensions.
    pub fn parts(&self) -> &'a Parts {
        self.parts
    }

    /// The body, byte for byte.
    pub fn body(&self) -> &'a [u8] {
        self.body
    }

    /// The one value of a header.
    ///
    /// # Errors
    ///
    /// If the header is missing, is not ASCII, or is repeated with different values.
    pub fn header(&self, name: &str) -> Result<&'a str, BoxError> {
        let headers = &self.parts.headers;
        let alias = self.alias.filter(|_| !headers.contains_key(name));
        let alias =
            alias.and_then(|(usual, other)| Some([other, name.strip_prefix(usual)?].concat()));
        let values = headers.get_all(alias.as_deref().unwrap_or(name));
        let problem = match values.iter().next() {
            None => "is missing",
            Some(first) if values.iter().any(|value| value != first) => {
                "is repeated with different values"
            }
            Some(first) => match first.to_str() {
                Ok(text) => return Ok(text.trim()),
                Err(_) => "is not ASCII",
            },
        };
        let alias = alias
            .map(|alias| format!(" (or `{alias}`)"))
            .unwrap_or_default();
        Err(format!("the header `{name}`{alias} {problem}").into())
    }

    /// The string or integer at an RFC 6901 pointer, such as `/signature/token`, in a JSON body.
    /// The rest of the body is not decoded.
    ///
    /// # Errors
    ///
    /// If the body is not JSON, or has no string or integer there. A repeated key is an error too,
    /// since the handler might read the value that was not verified.
    pub fn json(&self, pointer: &str) -> Result<String, BoxError> {
        match self.values_at(pointer)?[..] {
            [_, _, ..] => Err(format!("the body has `{pointer}` more than once").into()),
            ref values => last_scalar(values, pointer),
        }
    }

    /// Checks that a Unix time, in seconds or in milliseconds, is within `tolerance` of now.
    ///
    /// # Errors
    ///
    /// If the time is not a whole number, or is further off than that.
    pub fn check_time(&self, timestamp: &str, tolerance: Duration) -> Result<(), BoxError> {
        let then: u64 = timestamp
            .parse()
            .map_err(|_| "the timestamp is not a number of seconds or milliseconds")?;
        let now = self.now.duration_since(SystemTime::UNIX_EPOCH);
        let now = now.unwrap_or_default().as_secs();
        // Read in the wrong unit, a time is decades off, so the unit need not be known.
        let off = now.abs_diff(then).min(now.abs_diff(then / 1000));
        match tolerance.as_secs() {
            allowed if off <= allowed => Ok(()),
            300 => Err("the timestamp is over five minutes off".into()),
            allowed => Err(format!("the timestamp is over {allowed} seconds off").into()),
        }
    }

    /// As [`json`](Self::json), but of a repeated key the last counts.
    pub(super) fn last_json(&self, pointer: &str) -> Result<String, BoxError> {
        last_scalar(&self.values_at(pointer)?, pointer)
    }

    fn values_at(&self, pointer: &str) -> Result<Vec<&'a RawValue>, BoxError> {
        let steps = pointer
            .strip_prefix('/')
            .ok_or_else(|| format!("the JSON pointer `{pointer}` must start with `/`"))?
            .split('/')
            .map(|step| step.replace("~1", "/").replace("~0", "~"));
        json::find(self.body, steps).map_err(not_json)
    }

    pub(super) fn uri(&self) -> &'a Uri {
        original_uri(self.parts)
    }
}

/// `nest` strips its prefix from the request's own URI.
pub(super) fn original_uri(parts: &Parts) -> &Uri {
    let original = parts.extensions.get::<OriginalUri>();
    original.map_or(&parts.uri, |uri| &uri.0)
}

fn last_scalar(values: &[&RawValue], pointer: &str) -> Result<String, BoxError> {
    let scalar = values.last().and_then(|value| json::scalar(value));
    scalar
        .map(Cow::into_owned)
        .ok_or_else(|| format!("the body has no string or integer at `{pointer}`").into())
}

pub(super) fn not_json(error: serde_json::Error) -> BoxError {
    format!("the body is not JSON: {error}").into()
}

/// The headers and the body may hold a token, so they are not shown.
impl fmt::Debug for Delivery<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Delivery")
            .field("path", &self.uri().path())
            .finish_non_exhaustive()
    }
}
