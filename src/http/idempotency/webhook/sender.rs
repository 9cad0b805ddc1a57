//! A sender's description.

use std::fmt;

use hmac::{Hmac, KeyInit};
use http::HeaderName;
use sha2::Sha256;

use super::format::{Encoding, Signed, Timestamp, header_name};
use super::id::DeliveryId;
use crate::http::template::{self, Piece};

/// A sender that signs with HMAC-SHA256, for
/// [`IdempotencyLayer::webhook`](crate::IdempotencyLayer::webhook).
///
/// Each constructor takes several secrets, so that one can be rotated. Describe a sender that has
/// no preset from [`Sender::new`]:
///
/// ```
/// use axum_lock::webhook::{DeliveryId, Encoding, Sender, Timestamp};
///
/// // Acme-Signature: ts=1700000000,sig=<hex>, over "1700000000:<body>"
/// let acme = Sender::new("acme-signature", Encoding::Hex, DeliveryId::json("/event/id"), ["secret"])?
///     .prefix("sig=")
///     .timestamp(Timestamp::Field("ts="), "{timestamp}:{body}");
/// # Ok::<(), axum_lock::webhook::SecretError>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Sender {
    pub(super) keys: Vec<Hmac<Sha256>>,
    pub(super) header: HeaderName,
    pub(super) prefix: &'static str,
    pub(super) encoding: Encoding,
    pub(super) timestamp: Option<Timestamp>,
    pub(super) signed: Vec<Signed>,
    pub(super) id: DeliveryId,
    /// How its headers start, and another way in which it may spell that.
    pub(super) alias: Option<(&'static str, &'static str)>,
    /// The values of `type` in a JSON body that has no id and needs none.
    pub(super) handshakes: &'static [&'static str],
    pub(in crate::http::idempotency) body_limit: Option<usize>,
}

/// Why a sender's secrets cannot be used. It does not show them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SecretError {
    /// No secret was given, or one is empty, so anyone could sign.
    Empty,
    /// A Standard Webhooks secret is not base64 after `whsec_`.
    NotBase64,
}

impl Sender {
    /// A sender that puts a signature of the body in `header`. The secrets' bytes are the keys.
    ///
    /// # Panics
    ///
    /// If `header` is not a header name.
    #[track_caller]
    pub fn new(
        header: &str,
        encoding: Encoding,
        id: DeliveryId,
        secrets: impl IntoIterator<Item: AsRef<[u8]>>,
    ) -> Result<Self, SecretError> {
        let key = |secret: &[u8]| {
            Hmac::new_from_slice(secret)
                .ok()
                .filter(|_| !secret.is_empty())
        };
        let keys: Option<Vec<_>> = secrets
            .into_iter()
            .map(|secret| key(secret.as_ref()))
            .collect();
        Ok(Self {
            keys: keys
                .filter(|keys| !keys.is_empty())
                .ok_or(SecretError::Empty)?,
            header: header_name(header),
            prefix: "",
            encoding,
            timestamp: None,
            signed: vec![Signed::Body],
            id,
            alias: None,
            handshakes: &[],
            body_limit: None,
        })
    }

    /// What stands before each signature in the header, such as `sha256=`. The header may list
    /// several, apart by spaces or commas; those with another prefix are ignored.
    pub fn prefix(self, prefix: &'static str) -> Self {
        Self { prefix, ..self }
    }

    /// Refuses a delivery whose timestamp, in Unix seconds, is over five minutes off. `signed` is
    /// the text that the sender signs, with `{timestamp}`, `{body}` and any `{header.name}`.
    ///
    /// # Panics
    ///
    /// If `signed` is malformed, or leaves out the timestamp or the body.
    #[track_caller]
    pub fn timestamp(self, timestamp: Timestamp, signed: &str) -> Self {
        let piece = |piece| match piece {
            Piece::Text(text) => Ok(Signed::Text(text)),
            Piece::Header(name) => Ok(Signed::Header(name)),
            Piece::Param(name) if name == "timestamp" => Ok(Signed::Timestamp),
            Piece::Param(name) if name == "body" => Ok(Signed::Body),
            Piece::Query(name) | Piece::Json(name) | Piece::Param(name) => Err(format!(
                "`{{{name}}}` is not `{{timestamp}}`, `{{body}}` or a header"
            )),
        };
        let pieces: Vec<_> = match template::parse(signed)
            .and_then(|pieces| pieces.into_iter().map(piece).collect())
        {
            Ok(pieces) => pieces,
            Err(problem) => panic!("the signed text {signed:?} is malformed: {problem}"),
        };
        let covers = pieces.contains(&Signed::Timestamp) && pieces.contains(&Signed::Body);
        assert!(
            covers,
            "the signed text {signed:?} must have {{timestamp}} and {{body}}"
        );
        Self {
            timestamp: Some(timestamp),
            signed: pieces,
            ..self
        }
    }
}

impl fmt::Debug for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sender")
            .field("header", &self.header)
            .field("id", &self.id)
            .finish_non_exhaustive()
    }
}

impl fmt::Display for SecretError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Empty => "a webhook secret is empty, or none was given",
            Self::NotBase64 => "a webhook secret is not base64 after `whsec_`",
        })
    }
}

impl std::error::Error for SecretError {}
