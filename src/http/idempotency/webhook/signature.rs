//! The usual scheme: an HMAC-SHA256, in a header, of a text that has the body in it.

use std::time::Duration;

use axum::BoxError;
use hmac::{Hmac, Mac};
use http::HeaderName;
use sha2::Sha256;

use super::delivery::Delivery;
use super::format::{Encoding, Signed, Timestamp};
use super::url::PublicUrl;

const TOLERANCE: Duration = Duration::from_mins(5);
pub(super) const MISMATCH: &str = "the signature does not match";

#[derive(Clone)]
pub(super) struct Signature {
    pub(super) keys: Vec<Hmac<Sha256>>,
    pub(super) header: HeaderName,
    pub(super) prefix: &'static str,
    pub(super) encoding: Encoding,
    pub(super) timestamp: Option<Timestamp>,
    pub(super) signed: Vec<Signed>,
    pub(super) url: Option<PublicUrl>,
    /// Whether a signature over `url` exactly as it was given is accepted too. The request's query
    /// is then unsigned.
    pub(super) accepts_url_as_given: bool,
}

impl Signature {
    pub(super) fn verify(&self, delivery: &Delivery<'_>) -> Result<(), BoxError> {
        let name = &self.header;
        let header = delivery.header(name.as_str())?;
        let signatures: Vec<_> = self
            .items(header, self.prefix)
            .filter_map(|text| self.encoding.decode(text))
            .filter(|bytes| bytes.len() == 32)
            .collect();
        if signatures.is_empty() {
            return Err(format!("the header `{name}` has no well-formed signature").into());
        }
        let timestamp = self.fresh_timestamp(delivery, header)?;
        let matches = |url: &str| {
            let text = self.text(delivery, &timestamp, url);
            text.map(|text| is_signed(&self.keys, &text, &signatures))
        };
        let Some(url) = &self.url else {
            return matches("")?.then_some(()).ok_or_else(|| MISMATCH.into());
        };
        let called = url.called(delivery.uri());
        if matches(&called)? {
            url.check_called_path(delivery)
        } else if self.accepts_url_as_given && called != url.text && matches(&url.text)? {
            url.check_own_path(delivery)
        } else {
            Err(format!("{MISMATCH}; check the public URL as well as the secret").into())
        }
    }

    /// The items of the signature's header that start with `prefix`, without it.
    fn items<'a>(&self, header: &'a str, prefix: &'static str) -> impl Iterator<Item = &'a str> {
        // A mark that the signature's prefix has in it, as `v1,` has, does not separate items.
        let signature_prefix = self.prefix;
        header
            .split(move |letter: char| {
                letter.is_ascii_whitespace()
                    || (matches!(letter, ',' | ';') && !signature_prefix.contains(letter))
            })
            .filter_map(move |item| {
                let (start, rest) = item.split_at_checked(prefix.len())?;
                start.eq_ignore_ascii_case(prefix).then_some(rest)
            })
    }

    /// Empty for a sender that gives no time.
    fn fresh_timestamp(&self, delivery: &Delivery<'_>, header: &str) -> Result<String, BoxError> {
        let timestamp = match self.timestamp {
            None => return Ok(String::new()),
            Some(Timestamp::Header(name)) => delivery.header(name)?.to_owned(),
            Some(Timestamp::Json(pointer)) => delivery.json(pointer)?,
            Some(Timestamp::Field(prefix)) => self
                .items(header, prefix)
                .next()
                .ok_or_else(|| format!("the header `{}` has no timestamp", self.header))?
                .to_owned(),
        };
        delivery.check_time(&timestamp, TOLERANCE)?;
        Ok(timestamp)
    }

    fn text<'a>(
        &'a self,
        delivery: &Delivery<'a>,
        timestamp: &'a str,
        url: &'a str,
    ) -> Result<Vec<&'a [u8]>, BoxError> {
        let bytes = |piece: &'a Signed| {
            Ok(match piece {
                Signed::Text(text) => text.as_bytes(),
                Signed::Header(name) => delivery.header(name.as_str())?.as_bytes(),
                Signed::Timestamp => timestamp.as_bytes(),
                Signed::Method => delivery.parts.method.as_str().as_bytes(),
                Signed::Url => url.as_bytes(),
                Signed::Body => delivery.body,
            })
        };
        self.signed.iter().map(bytes).collect()
    }
}

/// Whether one of the keys made one of the signatures, over the pieces of `text` joined. The text
/// is hashed once for each key, however many signatures there are, and compared in constant time.
pub(super) fn is_signed<M: Mac + Clone>(
    keys: &[M],
    text: &[impl AsRef<[u8]>],
    signatures: &[Vec<u8>],
) -> bool {
    keys.iter().any(|key| {
        let mac = text.iter().fold(key.clone(), Mac::chain_update);
        let matches = |signature: &Vec<u8>| mac.clone().verify_slice(signature).is_ok();
        signatures.iter().any(matches)
    })
}
