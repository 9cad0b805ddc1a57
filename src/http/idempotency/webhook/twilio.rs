//! Twilio's scheme: an HMAC of the URL, and then of the form's names and values in sorted order.

use std::borrow::Cow;

use axum::BoxError;
use hmac::Hmac;
use http::request::Parts;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::delivery::{Delivery, original_uri};
use super::format::Encoding;
use super::id::DeliveryId;
use super::secret::{self, SecretError};
use super::signature::{MISMATCH, is_signed};
use super::url::PublicUrl;

pub(super) const HEADER: &str = "x-twilio-signature";
/// The same in each retry of a request, and not signed.
const RETRY_TOKEN: &str = "i-twilio-idempotency-token";
/// A request with this in its signed text counts as a message.
const MESSAGE_SID: &str = "MessageSid";
/// Twilio sends some dozens. The cap keeps the sorting of a forged form linear in its size.
const MAX_PARAMETERS: usize = 1000;

type Pair<'a> = (Cow<'a, str>, Cow<'a, str>);

#[derive(Clone)]
pub(super) struct Twilio {
    url: PublicUrl,
    sha1: Vec<Hmac<Sha1>>,
    sha256: Vec<Hmac<Sha256>>,
}

impl Twilio {
    pub(super) fn new(url: &str, secrets: &[Vec<u8>]) -> Result<Self, SecretError> {
        Ok(Self {
            url: PublicUrl::parse(url)?,
            sha1: secret::keys(secrets)?,
            sha256: secret::keys(secrets)?,
        })
    }

    pub(super) fn id(&self) -> DeliveryId {
        let url = self.url.clone();
        DeliveryId::from_fn(move |parts, body| id(&url, parts, body))
    }

    pub(super) fn verify(&self, delivery: &Delivery<'_>) -> Result<(), BoxError> {
        let signature = Encoding::Base64
            .decode(delivery.header(HEADER)?)
            .filter(|bytes| matches!(bytes.len(), 20 | 32))
            .ok_or_else(|| format!("the header `{HEADER}` has no well-formed signature"))?;
        let is_sha1 = signature.len() == 20;
        let signatures = [signature];
        let form = signed_form(delivery.parts, delivery.body)?;
        // Twilio's products differ in whether they sign the port.
        for url in self.url.without_and_with_port(delivery.uri()) {
            let mut text = vec![url.as_str()];
            text.extend(pieces(&form));
            let matches = if is_sha1 {
                is_signed(&self.sha1, &text, &signatures)
            } else {
                is_signed(&self.sha256, &text, &signatures)
            };
            if matches {
                return self.url.check_called_path(delivery);
            }
        }
        Err(format!("{MISMATCH}; check the public URL as well as the secret").into())
    }
}

/// A hash of the signed text from the path on, since one SID has many callbacks and they have no id.
///
/// Nothing separates the URL, the names and the values in that text, so one signature fits every way
/// of splitting it. The id therefore reads only the joined text.
fn id(url: &PublicUrl, parts: &Parts, body: &[u8]) -> Option<String> {
    let mut signed = url.path_and_query(original_uri(parts));
    signed.extend(pieces(&signed_form(parts, body).ok()?));
    let mut id = Sha256::new_with_prefix(Sha256::digest(&signed));
    // A message reaches each status once. But two requests in a call can be the same in all that
    // is signed, as when the caller presses one key twice, and only the token tells those apart.
    let is_message = signed.contains(MESSAGE_SID);
    if !is_message && let Some(token) = parts.headers.get(RETRY_TOKEN) {
        id.update(token);
    }
    Some(hex::encode(id.finalize()))
}

/// The pairs that are signed after the URL. A JSON body has none: its hash is in the URL instead.
fn signed_form<'a>(parts: &Parts, body: &'a [u8]) -> Result<Vec<Pair<'a>>, BoxError> {
    if let Some((_, hash)) = query(parts).find(|(name, _)| name == "bodySHA256") {
        if !hash.eq_ignore_ascii_case(&hex::encode(Sha256::digest(body))) {
            return Err("the body does not match `bodySHA256`".into());
        }
        return Ok(Vec::new());
    }
    let mut form: Vec<_> = form_urlencoded::parse(body)
        .take(MAX_PARAMETERS + 1)
        .collect();
    if form.len() > MAX_PARAMETERS {
        return Err(format!("the form has over {MAX_PARAMETERS} parameters").into());
    }
    // A repeated name is signed once with each of its distinct values.
    form.sort_unstable();
    form.dedup();
    Ok(form)
}

fn query(parts: &Parts) -> form_urlencoded::Parse<'_> {
    form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes())
}

fn pieces<'a>(form: &'a [Pair<'_>]) -> impl Iterator<Item = &'a str> {
    form.iter()
        .flat_map(|(name, value)| [name.as_ref(), value.as_ref()])
}
