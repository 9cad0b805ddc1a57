//! Where a delivery's id is.

use std::fmt;
use std::sync::Arc;

use axum::BoxError;
use http::HeaderName;
use http::request::Parts;
use sha2::{Digest, Sha256};

use super::delivery::Delivery;
use super::format::{header_name, json_pointer};
use crate::http::idempotency::key::MAX_KEY_LEN;

type IdFn = dyn Fn(&Parts, &[u8]) -> Option<String> + Send + Sync;

/// Where a sender puts the id that stays the same when it retries a delivery.
#[derive(Clone)]
pub struct DeliveryId(Source);

#[derive(Clone)]
enum Source {
    Header(HeaderName),
    Json(String),
    BodyHash,
    Closure(Arc<IdFn>),
}

impl DeliveryId {
    /// In a header.
    ///
    /// # Panics
    ///
    /// If `name` is not a header name.
    #[track_caller]
    pub fn header(name: &str) -> Self {
        Self(Source::Header(header_name(name)))
    }

    /// A string or an integer in a JSON body, at an RFC 6901 pointer such as `/event/id`.
    ///
    /// # Panics
    ///
    /// If the pointer does not start with `/`.
    #[track_caller]
    pub fn json(pointer: &str) -> Self {
        Self(Source::Json(json_pointer(pointer)))
    }

    /// The body's SHA-256 in hexadecimal, for a sender that gives no id, or does not sign it.
    ///
    /// The sender must retry with the same bytes, and must put something in each event, such as
    /// its time, that sets it apart from the others.
    pub fn body_hash() -> Self {
        Self(Source::BodyHash)
    }

    /// Found by a closure over a verified request and its body. `None` is answered with 400.
    pub fn from_fn(find: impl Fn(&Parts, &[u8]) -> Option<String> + Send + Sync + 'static) -> Self {
        Self(Source::Closure(Arc::new(find)))
    }

    pub(super) fn find(&self, delivery: &Delivery<'_>) -> Result<String, BoxError> {
        let id = match &self.0 {
            Source::Header(name) => delivery.header(name.as_str())?.to_owned(),
            Source::Json(pointer) => delivery.last_json(pointer)?,
            Source::BodyHash => hex::encode(Sha256::digest(delivery.body)),
            Source::Closure(find) => {
                find(delivery.parts, delivery.body).ok_or("the delivery has no id")?
            }
        };
        if id.is_empty() || id.chars().count() > MAX_KEY_LEN {
            return Err(
                format!("the delivery's id must have 1 to {MAX_KEY_LEN} characters").into(),
            );
        }
        Ok(id)
    }
}

impl fmt::Debug for DeliveryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Source::Header(name) => f.debug_tuple("Header").field(name).finish(),
            Source::Json(pointer) => f.debug_tuple("Json").field(pointer).finish(),
            Source::BodyHash => f.write_str("BodyHash"),
            Source::Closure(_) => f.write_str("Closure"),
        }
    }
}
