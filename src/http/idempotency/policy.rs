//! Where the two policies differ: who is asking, with what key and payload, and what is worth recording.

use std::fmt;
use std::sync::Arc;

use axum::extract::OriginalUri;
use bytes::Bytes;
use http::request::Parts;
use http::{Method, StatusCode};

use super::fingerprint::{Fingerprint, hash};
use super::key;
use crate::http::Rejection;

pub(super) type CallerFn = dyn Fn(&Parts) -> Option<String> + Send + Sync;

#[derive(Clone)]
pub(super) enum Policy {
    Api {
        caller: Arc<CallerFn>,
    },
    #[cfg(feature = "webhooks")]
    Webhook {
        endpoint: String,
        sender: Box<super::webhook::Sender>,
    },
}

/// Which record a request belongs to.
pub(super) struct Identity {
    pub(super) key: String,
    /// Names the record.
    pub(super) id: String,
}

impl Policy {
    pub(super) fn is_webhook(&self) -> bool {
        !matches!(self, Self::Api { .. })
    }

    /// What can be settled before the body is read. `Ok(false)` lets the request pass untouched.
    pub(super) fn applies(&self, parts: &Parts, key_optional: bool) -> Result<bool, Rejection> {
        match self {
            Self::Api { .. } if parts.method.is_safe() => Ok(false),
            Self::Api { .. } => match key::from_headers(&parts.headers)? {
                None if !key_optional => Err(key::bad("is missing")),
                key => Ok(key.is_some()),
            },
            #[cfg(feature = "webhooks")]
            Self::Webhook { sender, .. } => sender.check_headers(parts).map(|()| true),
        }
    }

    /// `None` for a verified handshake, which has no id.
    #[cfg_attr(not(feature = "webhooks"), expect(unused_variables))]
    pub(super) fn identify(
        &self,
        parts: &Parts,
        body: &[u8],
    ) -> Result<Option<Identity>, Rejection> {
        let identity = |scope: &str, key: String| Identity {
            id: self.record_id(scope, &parts.method, original_uri(parts).path(), &key),
            key,
        };
        match self {
            Self::Api { caller } => {
                let caller = caller(parts)
                    .filter(|caller| !caller.is_empty())
                    .ok_or(Rejection::NoCaller)?;
                Ok(key::from_headers(&parts.headers)?.map(|key| identity(&caller, key)))
            }
            #[cfg(feature = "webhooks")]
            Self::Webhook { endpoint, sender } => {
                let verified = sender.verify(parts, body, std::time::SystemTime::now());
                verified.inspect_err(
                    |why| tracing::warn!(endpoint, %why, "refused a webhook delivery"),
                )?;
                Ok(sender
                    .delivery_id(parts, body)?
                    .map(|id| identity(endpoint, id)))
            }
        }
    }

    /// `scope` is the caller, or a webhook's endpoint. Nothing is normalised, since merging two
    /// records would give one caller another's answer.
    pub(super) fn record_id(&self, scope: &str, method: &Method, path: &str, key: &str) -> String {
        let policy = if self.is_webhook() { "webhook" } else { "api" };
        hex::encode(hash(
            [policy, scope, method.as_str(), path, key].map(str::as_bytes),
        ))
    }

    /// `custom` is what the application's closure has made of the request.
    pub(super) fn fingerprint(
        &self,
        parts: &Parts,
        body: &Bytes,
        custom: Option<&[u8]>,
    ) -> Fingerprint {
        let query = original_uri(parts).query().unwrap_or_default();
        // A webhook's retries may differ in their bytes, so all its payloads count as the same.
        match (custom, self.is_webhook()) {
            (None, true) => Fingerprint::default(),
            (None, false) => Fingerprint::of(query, &parts.headers, body),
            (Some(custom), true) => Fingerprint::custom(Default::default(), custom),
            (Some(custom), false) => Fingerprint::custom(hash([query.as_bytes(), body]), custom),
        }
    }

    /// Whether a handler's answer with this status is recorded, unless the application has a rule.
    pub(super) fn records(&self, status: StatusCode) -> bool {
        if self.is_webhook() {
            status.is_success()
        } else {
            !matches!(status.as_u16(), 401 | 403 | 408 | 415 | 429)
        }
    }
}

/// `nest` strips its prefix from the request's own URI.
fn original_uri(parts: &Parts) -> &http::Uri {
    parts
        .extensions
        .get::<OriginalUri>()
        .map_or(&parts.uri, |uri| &uri.0)
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_webhook() { "Webhook" } else { "Api" })
    }
}
