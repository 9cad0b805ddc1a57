//! From secrets, as people paste them, to keys.

use std::fmt;

use base64::Engine;
use hmac::KeyInit;

use super::format::BASE64;
use crate::name::unquote;

/// Why a sender cannot be set up: either a secret is unusable, or the public URL is, although that
/// is not a secret. The error shows neither.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SecretError {
    /// No secret was given, or one is empty, so anyone could sign.
    Empty,
    /// A Standard Webhooks secret is not base64 after `whsec_`.
    NotBase64,
    /// An Adyen key is not hexadecimal.
    NotHex,
    /// The public URL is not a whole `http` or `https` URL.
    NotAUrl,
}

/// A secret without the quotes and white space around it, for code that uses the secret itself, such
/// as a closure for [`Sender::from_fn`](super::Sender::from_fn).
///
/// ```
/// assert_eq!(axum_lock::webhook::clean_secret("'secret'\n"), Ok("secret"));
/// ```
///
/// # Errors
///
/// If the secret is blank.
pub fn clean_secret(secret: &str) -> Result<&str, SecretError> {
    Some(cleaned(secret))
        .filter(|secret| !is_blank(secret.as_bytes()))
        .ok_or(SecretError::Empty)
}

/// A bare prefix is what an unset variable leaves, so it counts as empty.
fn is_blank(secret: &[u8]) -> bool {
    matches!(secret, b"" | b"whsec_")
}

/// Text from a file or an environment often comes with a newline, or in quotes of either kind.
pub(super) fn cleaned(text: &str) -> &str {
    let text = unquote(text);
    let inside = text
        .strip_prefix('\'')
        .and_then(|rest| rest.strip_suffix('\''));
    inside.map_or(text, str::trim)
}

/// Each secret cleaned, and also as it was given, since its quotes or spaces may be a part of it.
pub(super) fn spellings(
    secrets: impl IntoIterator<Item: AsRef<[u8]>>,
) -> Result<Vec<Vec<u8>>, SecretError> {
    let mut all = Vec::new();
    for secret in secrets {
        let given = secret.as_ref();
        let mut forms = match str::from_utf8(given) {
            Ok(text) => [cleaned(text), unquote(text), text]
                .map(str::as_bytes)
                .to_vec(),
            Err(_) => vec![given],
        };
        if forms.iter().any(|form| is_blank(form)) {
            return Err(SecretError::Empty);
        }
        forms.dedup();
        all.extend(forms.into_iter().map(<[u8]>::to_vec));
    }
    if all.is_empty() {
        return Err(SecretError::Empty);
    }
    Ok(all)
}

/// The keys of every spelling of each secret.
pub(super) fn keys<Mac: KeyInit>(
    secrets: impl IntoIterator<Item: AsRef<[u8]>>,
) -> Result<Vec<Mac>, SecretError> {
    // HMAC takes a key of any length, so this makes no error of its own.
    let key = |secret: &Vec<u8>| Mac::new_from_slice(secret).map_err(|_| SecretError::Empty);
    spellings(secrets)?.iter().map(key).collect()
}

pub(super) fn as_bytes(secrets: impl IntoIterator<Item: AsRef<str>>) -> Vec<Vec<u8>> {
    let bytes = secrets.into_iter().map(|secret| secret.as_ref().into());
    bytes.collect()
}

/// Supabase shows a Standard Webhooks secret with its version in front, as `v1,whsec_…`.
pub(super) fn from_base64(
    secrets: impl IntoIterator<Item: AsRef<str>>,
) -> Result<Vec<Vec<u8>>, SecretError> {
    let decode = |secret: &str| {
        let secret = secret.strip_prefix("v1,").map_or(secret, str::trim_start);
        BASE64.decode(secret.strip_prefix("whsec_").unwrap_or(secret))
    };
    secrets
        .into_iter()
        .map(|secret| decode(cleaned(secret.as_ref())).map_err(|_| SecretError::NotBase64))
        .collect()
}

pub(super) fn from_hex(
    secrets: impl IntoIterator<Item: AsRef<str>>,
) -> Result<Vec<Vec<u8>>, SecretError> {
    secrets
        .into_iter()
        .map(|secret| hex::decode(cleaned(secret.as_ref())).map_err(|_| SecretError::NotHex))
        .collect()
}

impl fmt::Display for SecretError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Empty => "a webhook secret is empty, or none was given",
            Self::NotBase64 => "a webhook secret is not base64 after `whsec_`",
            Self::NotHex => "a webhook key is not an even number of hexadecimal digits",
            Self::NotAUrl => {
                "a webhook's public URL must be whole, as in https://app.example/hooks/acme"
            }
        })
    }
}

impl std::error::Error for SecretError {}
