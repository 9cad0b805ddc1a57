//! A sender's description.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use axum::BoxError;
use hmac::Hmac;
use http::HeaderName;
use sha2::{Digest, Sha256};

use super::delivery::Delivery;
use super::format::{Encoding, Signed, Timestamp, header_name, json_pointer, signed_text};
use super::id::DeliveryId;
use super::secret::{self, SecretError};
use super::signature::Signature;
use super::twilio::Twilio;
use super::url::PublicUrl;

pub(super) const DAY: Duration = Duration::from_hours(24);

type VerifyFn = dyn Fn(&Delivery<'_>) -> Result<(), BoxError> + Send + Sync;

/// How a sender's deliveries are verified and told apart, for
/// [`IdempotencyLayer::webhook`](crate::IdempotencyLayer::webhook).
///
/// Each constructor takes several secrets, so that one can be rotated. Describe a sender that has
/// no preset from [`Sender::new`] if it signs with HMAC-SHA256, and otherwise from
/// [`Sender::token`] or [`Sender::from_fn`].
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
    pub(super) scheme: Scheme,
    pub(super) id: DeliveryId,
    /// How its headers start, and another way in which it may spell that.
    pub(super) alias: Option<(&'static str, &'static str)>,
    /// Each is a JSON pointer, and the value there that marks a handshake.
    pub(super) handshakes: Vec<(String, String)>,
    pub(in crate::http::idempotency) keep: Duration,
    pub(in crate::http::idempotency) body_limit: Option<usize>,
}

#[derive(Clone)]
pub(super) enum Scheme {
    Signature(Signature),
    /// Hashes are compared, so that the time taken does not show a token's length either.
    Token {
        header: HeaderName,
        hashes: Vec<[u8; 32]>,
    },
    Twilio(Twilio),
    Adyen(Vec<Hmac<Sha256>>),
    Closure(Arc<VerifyFn>),
}

impl Sender {
    /// A sender that puts an HMAC-SHA256 of the body in `header`. The secrets' bytes are the keys.
    /// One that has quotes or white space around it is also tried without them.
    ///
    /// # Errors
    ///
    /// If there is no secret, or one is blank.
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
        let signature = Signature {
            keys: secret::keys(secrets)?,
            header: header_name(header),
            prefix: "",
            encoding,
            timestamp: None,
            signed: vec![Signed::Body],
            url: None,
            accepts_url_as_given: false,
        };
        Ok(Self::with_scheme(Scheme::Signature(signature), id))
    }

    /// A sender that signs nothing, and puts the secret itself in `header`. It is compared in
    /// constant time.
    ///
    /// # Errors
    ///
    /// If there is no token, or one is blank.
    ///
    /// # Panics
    ///
    /// If `header` is not a header name.
    #[track_caller]
    pub fn token(
        header: &str,
        id: DeliveryId,
        tokens: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Self, SecretError> {
        let tokens = secret::spellings(secret::as_bytes(tokens))?;
        let scheme = Scheme::Token {
            header: header_name(header),
            hashes: Vec::from_iter(tokens.iter().map(|token| Sha256::digest(token).into())),
        };
        Ok(Self::with_scheme(scheme, id))
    }

    /// A sender of any other scheme, such as a public key or a signature in the body.
    ///
    /// An error from `verify` is answered with 401, and the client sees its text. The closure runs
    /// on requests from anyone, so it must not block, and must compare secrets in constant time.
    ///
    /// ```
    /// use axum_lock::webhook::{DeliveryId, Sender};
    /// use ed25519_dalek::{Signature, VerifyingKey};
    ///
    /// fn acme(key: VerifyingKey) -> Sender {
    ///     Sender::from_fn(DeliveryId::body_hash(), move |delivery| {
    ///         let signature = hex::decode(delivery.header("acme-signature")?)?;
    ///         Ok(key.verify_strict(delivery.body(), &Signature::from_slice(&signature)?)?)
    ///     })
    /// }
    /// ```
    pub fn from_fn(
        id: DeliveryId,
        verify: impl Fn(&Delivery<'_>) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self {
        Self::with_scheme(Scheme::Closure(Arc::new(verify)), id)
    }

    pub(super) fn with_scheme(scheme: Scheme, id: DeliveryId) -> Self {
        Self {
            scheme,
            id,
            alias: None,
            handshakes: Vec::new(),
            keep: 7 * DAY,
            body_limit: None,
        }
    }

    /// What stands before each signature in the header, such as `sha256=`. The header may list
    /// several, separated by spaces, commas or semicolons; those with another prefix are ignored.
    ///
    /// # Panics
    ///
    /// If the sender is from [`token`](Self::token), [`from_fn`](Self::from_fn), or the preset for
    /// Twilio or Adyen. Those have schemes of their own.
    #[track_caller]
    pub fn prefix(mut self, prefix: &'static str) -> Self {
        self.signature("prefix").prefix = prefix;
        self
    }

    /// The public URL that the sender calls, for `{url}` in the signed text. The request's query
    /// takes the place of the URL's own, and a URL with no path takes the request's path too.
    ///
    /// If the URL has a path, the request's must be the same but for a fixed prefix that a proxy adds
    /// or strips. A delivery on any other path is answered with 401.
    ///
    /// The result becomes a `Sender` again once it is given a signed text that has `{url}`.
    ///
    /// # Errors
    ///
    /// If `url` is not a whole `http` or `https` URL.
    ///
    /// # Panics
    ///
    /// For the same senders as [`prefix`](Self::prefix).
    #[track_caller]
    pub fn url(mut self, url: &str) -> Result<SenderWithUrl, SecretError> {
        self.signature("url").url = Some(PublicUrl::parse(url)?);
        Ok(SenderWithUrl(self))
    }

    /// The text that the sender signs, if that is more than the body. It has `{body}`, and may
    /// have `{method}`, `{url}` and any `{header.name}`. For a text with a time in it, use
    /// [`timestamp`](Self::timestamp) instead.
    ///
    /// # Panics
    ///
    /// If `signed` is malformed or leaves out the body. It must have `{url}` if [`url`](Self::url)
    /// was called, and not otherwise. It also panics for the same senders as [`prefix`](Self::prefix).
    #[track_caller]
    pub fn signs(mut self, signed: &str) -> Self {
        let signature = self.signature("signs");
        let pieces = signed_text(signed);
        let has = |piece| pieces.contains(&piece);
        let problem = match signature.timestamp {
            _ if !has(Signed::Body) => "must have {body}",
            _ if has(Signed::Url) && signature.url.is_none() => {
                "has {url}, so call `.url(..)` before giving it"
            }
            _ if !has(Signed::Url) && signature.url.is_some() => {
                "must have {url}, or else leave out `.url(..)`"
            }
            None if has(Signed::Timestamp) => "has {timestamp}, so give it to `.timestamp(..)`",
            // A time in the body is signed with the body.
            Some(Timestamp::Header(_) | Timestamp::Field(_)) if !has(Signed::Timestamp) => {
                "must have {timestamp} and {body}"
            }
            _ => {
                signature.signed = pieces;
                return self;
            }
        };
        panic!("the signed text {signed:?} {problem}")
    }

    /// Refuses a delivery whose time, in Unix seconds or milliseconds, is over five minutes off.
    /// `signed` is as for [`signs`](Self::signs), with `{timestamp}` unless the time is in the body.
    ///
    /// # Panics
    ///
    /// In the same cases as `signs`, and if `signed` leaves out the time or a JSON pointer is malformed.
    #[track_caller]
    pub fn timestamp(mut self, timestamp: Timestamp, signed: &str) -> Self {
        if let Timestamp::Json(pointer) = timestamp {
            json_pointer(pointer);
        }
        self.signature("timestamp").timestamp = Some(timestamp);
        self.signs(signed)
    }

    /// Marks a JSON body that has this string or integer at `pointer` as a handshake. Once it is
    /// verified, a handshake reaches the handler every time, needs no id and leaves no record.
    ///
    /// # Panics
    ///
    /// If the pointer does not start with `/`.
    #[track_caller]
    pub fn handshake(mut self, pointer: &str, value: impl fmt::Display) -> Self {
        let handshake = (json_pointer(pointer), value.to_string());
        self.handshakes.push(handshake);
        self
    }

    /// How long this sender's records are kept, which should outlast its retries. The default is
    /// 7 days. [`IdempotencyLayer::keep_for`](crate::IdempotencyLayer::keep_for) overrides it.
    pub fn keep_for(self, keep: Duration) -> Self {
        Self { keep, ..self }
    }

    #[track_caller]
    pub(super) fn signature(&mut self, setter: &str) -> &mut Signature {
        match &mut self.scheme {
            Scheme::Signature(signature) => signature,
            _ => panic!("`{setter}` is only for a sender that `Sender::new` can describe"),
        }
    }

    /// The header without which no delivery can be verified, if that is known.
    pub(super) fn required_header(&self) -> Option<&str> {
        match &self.scheme {
            Scheme::Signature(Signature { header, .. }) | Scheme::Token { header, .. } => {
                Some(header.as_str())
            }
            Scheme::Twilio(_) => Some(super::twilio::HEADER),
            Scheme::Adyen(_) | Scheme::Closure(_) => None,
        }
    }
}

/// A sender that has a [public URL](Sender::url), and still needs the signed text that uses it.
///
/// A layer does not take one, so a URL cannot be given and then go unchecked:
///
/// ```compile_fail,E0308
/// use axum_lock::webhook::{DeliveryId, Encoding, Sender};
/// use axum_lock::{IdempotencyLayer, Locks};
///
/// let acme = Sender::new("acme-signature", Encoding::Hex, DeliveryId::body_hash(), ["secret"])?
///     .url("https://app.example/hooks/acme")?;
/// let once = IdempotencyLayer::webhook(&Locks::in_memory(), "acme", acme);
/// # Ok::<(), axum_lock::webhook::SecretError>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "give it a signed text that has {url}, with `signs` or `timestamp`"]
pub struct SenderWithUrl(Sender);

impl SenderWithUrl {
    /// Sets the signed text, as [`Sender::signs`] does.
    ///
    /// # Panics
    ///
    /// In the same cases as that method, which include a `signed` that lacks `{url}`.
    #[track_caller]
    pub fn signs(self, signed: &str) -> Sender {
        self.0.signs(signed)
    }

    /// Sets the timestamp and the signed text, as [`Sender::timestamp`] does.
    ///
    /// # Panics
    ///
    /// In the same cases as that method, which include a `signed` that lacks `{url}`.
    #[track_caller]
    pub fn timestamp(self, timestamp: Timestamp, signed: &str) -> Sender {
        self.0.timestamp(timestamp, signed)
    }
}

impl fmt::Debug for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sender")
            .field("header", &self.required_header())
            .field("id", &self.id)
            .field("keep", &self.keep)
            .finish_non_exhaustive()
    }
}
