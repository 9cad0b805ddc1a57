//! Whether a retry has the same payload as the first request.
//!
//! A client that builds its request again may order keys differently, or choose another multipart
//! boundary. So besides a hash of the bytes there is one of what they mean. Each value goes into that
//! hash after its length or as a hash of its own, so two payloads that differ in a value differ in it.

use std::borrow::Cow;

use bytes::Bytes;
use futures_util::FutureExt;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue};
use percent_encoding::percent_decode;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use crate::http::json::{self, Place};
use crate::http::media::MediaType;

/// JSON below this depth is compared as it is written. Each level is one more pass over its text.
const MAX_JSON_DEPTH: usize = 32;
const CUSTOM: &str = "custom-";

pub(super) type Hash = [u8; 32];

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Fingerprint {
    /// Of the query and the body as they were sent. Release 0.1.0 knows only this.
    pub(super) exact: Hash,
    /// Of their values, or of what the application's closure has made of the request.
    pub(super) meaning: Option<HeaderValue>,
}

impl Fingerprint {
    pub(super) fn of(query: &str, headers: &HeaderMap, body: &Bytes) -> Self {
        let body_values = match MediaType::of(headers) {
            MediaType::Json => json_hash(body),
            // curl gives this type to whatever it sends, but a form has no bare spaces or quotes.
            MediaType::Form if !body.iter().any(|byte| b" \"".contains(byte)) => {
                Some(form_hash(body))
            }
            MediaType::Multipart => multipart_hash(headers, body),
            _ => None,
        };
        let query_values = || form_hash(query.as_bytes());
        let meaning = match body_values {
            Some(values) => Some(hash([b"values", &query_values(), &values])),
            None if query.is_empty() => None,
            None => Some(hash([b"bytes", &query_values(), body])),
        };
        Self {
            exact: hash([query.as_bytes(), body]),
            meaning: meaning.and_then(|meaning| hex::encode(meaning).try_into().ok()),
        }
    }

    pub(super) fn custom(exact: Hash, meaning: &[u8]) -> Self {
        let meaning = CUSTOM.to_owned() + &hex::encode(hash([meaning]));
        Self {
            exact,
            meaning: meaning.try_into().ok(),
        }
    }

    fn is_custom(&self) -> bool {
        let meaning = self.meaning.as_ref();
        meaning.is_some_and(|meaning| meaning.as_bytes().starts_with(CUSTOM.as_bytes()))
    }

    pub(super) fn matches(&self, other: &Self) -> bool {
        // A closure may tell two requests apart by something that is in neither query nor body.
        if self.is_custom() && other.is_custom() {
            return self.meaning == other.meaning;
        }
        self.exact == other.exact || (self.meaning.is_some() && self.meaning == other.meaning)
    }
}

fn add(hasher: &mut Sha256, field: &[u8]) {
    hasher.update((field.len() as u64).to_be_bytes());
    hasher.update(field);
}

pub(super) fn hash<const N: usize>(fields: [&[u8]; N]) -> Hash {
    let mut hasher = Sha256::new();
    for field in fields {
        add(&mut hasher, field);
    }
    hasher.finalize().into()
}

/// The order of the names does not count, but that of one name's values does.
fn form_hash(form: &[u8]) -> Hash {
    // A form library would make text of the values, and so merge those that are not UTF-8.
    let spaced = |byte: &u8| if *byte == b'+' { b' ' } else { *byte };
    let form: Vec<u8> = form.iter().map(spaced).collect();
    let mut pairs = Vec::new();
    for pair in form
        .split(|byte| *byte == b'&')
        .filter(|pair| !pair.is_empty())
    {
        let mut halves = pair.splitn(2, |byte| *byte == b'=');
        let name = Cow::from(percent_decode(halves.next().unwrap_or_default()));
        pairs.push((name, halves.next().unwrap_or_default()));
    }
    pairs.sort_by(|(one, _), (other, _)| one.cmp(other));

    let mut hasher = Sha256::new();
    for (name, value) in pairs {
        add(&mut hasher, &name);
        add(&mut hasher, &Cow::from(percent_decode(value)));
    }
    hasher.finalize().into()
}

/// Each part's headers and content, in order. `None` if the body is malformed.
fn multipart_hash(headers: &HeaderMap, body: &Bytes) -> Option<Hash> {
    let boundary = multer::parse_boundary(headers.get(CONTENT_TYPE)?.to_str().ok()?).ok()?;
    let whole = futures_util::stream::iter([Ok::<_, multer::Error>(body.clone())]);
    let mut parts = multer::Multipart::new(whole, boundary);
    let mut hasher = Sha256::new();
    // All of the body is there, so nothing has to be waited for.
    while let Some(mut part) = parts.next_field().now_or_never()?.ok()? {
        hasher.update((part.headers().len() as u64).to_be_bytes());
        for (name, value) in part.headers() {
            add(&mut hasher, name.as_ref());
            add(&mut hasher, value.as_bytes());
        }
        let mut content = Sha256::new();
        while let Some(chunk) = part.chunk().now_or_never()?.ok()? {
            content.update(chunk);
        }
        hasher.update(content.finalize());
    }
    Some(hasher.finalize().into())
}

fn json_hash(body: &[u8]) -> Option<Hash> {
    let mut hasher = Sha256::new();
    add_json(&mut hasher, json::parse(body).ok()?, 0);
    Some(hasher.finalize().into())
}

/// Adds the value with no spaces, its keys in order, and its strings unescaped. A number is added as
/// it is written, since parsing could round two numbers to one.
fn add_json(hasher: &mut Sha256, value: &RawValue, depth: usize) {
    let written = value.get().as_bytes();
    let bracket = match written.first() {
        Some(bracket @ (b'[' | b'{')) if depth < MAX_JSON_DEPTH => *bracket,
        _ => {
            let text = json::text(value);
            hasher.update(if text.is_some() { "\"" } else { "=" });
            return add(hasher, text.as_deref().map_or(written, str::as_bytes));
        }
    };
    hasher.update([bracket]);
    let mut members = Vec::new();
    // The syntax of the whole body has been checked.
    _ = json::for_each_child(value.get(), |place, child| match place {
        Place::Key(key) => members.push((json::text(key), key, child)),
        Place::Index(_) => add_json(hasher, child, depth + 1),
    });
    // It is stable, so the values of a repeated key keep their order.
    members.sort_by(|(one, ..), (other, ..)| one.cmp(other));
    for (_, key, child) in members {
        add_json(hasher, key, depth + 1);
        add_json(hasher, child, depth + 1);
    }
    hasher.update("]");
}

/// No body upsets a parser. Two forms or JSON values that differ do not match, and one JSON value
/// matches itself however it is spaced.
#[cfg(any(test, fuzzing))]
pub(crate) fn check(input: &[u8]) {
    use std::collections::BTreeSet;

    use serde_json::Value;

    let of = |media_type: &'static str, body: &[u8]| {
        let headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static(media_type))]);
        Fingerprint::of("", &headers, &Bytes::copy_from_slice(body))
    };
    of("multipart/form-data; boundary=a", input);
    let of_json = |body: &[u8]| of("application/json", body);
    let read = |body: &[u8]| serde_json::from_slice::<Value>(body).ok();
    let mut halves = input.splitn(2, |byte| *byte == b'\n');
    let (one, other) = (halves.next().unwrap(), halves.next().unwrap_or_default());
    if form_hash(one) == form_hash(other) {
        let pairs = |form: &[u8]| {
            form_urlencoded::parse(form)
                .into_owned()
                .collect::<BTreeSet<_>>()
        };
        assert_eq!(pairs(one), pairs(other));
    }
    if of_json(one).matches(&of_json(other)) {
        assert!(read(one).is_none() || read(other).is_none() || read(one) == read(other));
    }
    if let Some(value) = read(one).filter(|_| one.len() < 2 * MAX_JSON_DEPTH) {
        let (dense, spread) = (format!("{value}"), format!("{value:#}"));
        assert!(of_json(dense.as_bytes()).matches(&of_json(spread.as_bytes())));
    }
}
