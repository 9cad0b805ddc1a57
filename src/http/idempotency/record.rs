//! A recorded response, and its encoding.
//!
//! Version 1, with big-endian numbers:
//!
//! | Bytes | Content |
//! |---|---|
//! | 1 | the version |
//! | 32 | the hash of the request's query and body |
//! | 2 | the status |
//! | 1 | 1 if the response follows, or 0 if it could not be kept |
//! | … | the headers, then the trailers: a count, then each name and each value after its length, all in 4 bytes |
//! | 8 + n | the body, after its length |
//!
//! Release 0.1.0 reads nothing but that, so two more facts are stored as headers, which it replays and
//! this release does not. [`MEANING`] is the second hash of a [`Fingerprint`]. A response that could
//! not be kept has no headers, so one with such a hash is stored as the 410 that a retry gets, with its
//! own status in [`UNKEPT_STATUS`].

use axum::body::Body;
use axum::response::Response;
use bytes::{Buf, BufMut, Bytes};
use http::header::{CONNECTION, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::fingerprint::{Fingerprint, Hash};
use crate::http::lookahead::Lookahead;
use crate::http::rejection::{PROBLEM_JSON, Rejection};

const VERSION: u8 = 1;
const MEANING: &str = "idempotent-fingerprint";
const UNKEPT_STATUS: &str = "idempotent-status";

/// Two are the record's own. Cookies belong to one client, and the others to one connection.
const DROPPED_HEADERS: [&str; 11] = [
    MEANING,
    UNKEPT_STATUS,
    "set-cookie",
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

#[derive(Debug, PartialEq)]
pub(super) struct Record {
    pub(super) fingerprint: Fingerprint,
    pub(super) status: StatusCode,
    pub(super) content: Option<Content<HeaderMap, Bytes>>,
}

#[derive(Debug, PartialEq)]
pub(super) struct Content<H, B> {
    pub(super) headers: H,
    pub(super) trailers: Option<H>,
    pub(super) body: B,
}

pub(super) fn encode(
    fingerprint: &Fingerprint,
    status: StatusCode,
    content: Option<Content<&HeaderMap, &[u8]>>,
) -> Bytes {
    let meaning = fingerprint.meaning.as_ref();
    let meaning = meaning.map(|meaning| [MEANING.as_bytes(), meaning.as_bytes()]);
    let (None, Some(meaning)) = (&content, meaning) else {
        return write(&fingerprint.exact, status, content, meaning.as_slice());
    };
    let refusal = Rejection::NotReplayable(status);
    let problem = refusal.problem();
    let content = Content {
        headers: &HeaderMap::from_iter([(CONTENT_TYPE, PROBLEM_JSON)]),
        trailers: None,
        body: problem.as_bytes(),
    };
    let own = [meaning, [UNKEPT_STATUS, status.as_str()].map(str::as_bytes)];
    write(&fingerprint.exact, refusal.status(), Some(content), &own)
}

/// A name and a value.
type Field<'a> = [&'a [u8]; 2];

fn write(
    exact: &Hash,
    status: StatusCode,
    content: Option<Content<&HeaderMap, &[u8]>>,
    own_headers: &[Field<'_>],
) -> Bytes {
    let mut out = Vec::with_capacity(
        content
            .as_ref()
            .map_or(36, |content| 384 + content.body.len()),
    );
    out.put_u8(VERSION);
    out.put_slice(exact);
    out.put_u16(status.as_u16());
    out.put_u8(content.is_some().into());
    if let Some(content) = content {
        put_fields(&mut out, content.headers, own_headers);
        put_fields(&mut out, content.trailers.unwrap_or(&HeaderMap::new()), &[]);
        out.put_u64(content.body.len() as u64);
        out.put_slice(content.body);
    }
    out.into()
}

fn put_fields(out: &mut Vec<u8>, fields: &HeaderMap, own: &[Field<'_>]) {
    let connection = || {
        fields
            .get_all(CONNECTION)
            .iter()
            .filter_map(|value| value.to_str().ok())
            .flat_map(|value| value.split(','))
    };
    let is_kept = |name: &str| {
        !DROPPED_HEADERS.contains(&name)
            && !connection().any(|hop| hop.trim().eq_ignore_ascii_case(name))
    };
    let kept = || fields.iter().filter(|(name, _)| is_kept(name.as_str()));
    out.put_u32((kept().count() + own.len()) as u32);
    let kept = kept().map(|(name, value)| [name.as_ref(), value.as_bytes()]);
    for text in kept.chain(own.iter().copied()).flatten() {
        out.put_u32(text.len() as u32);
        out.put_slice(text);
    }
}

/// `None` for another version, or for bytes that are not a whole record.
pub(super) fn decode(mut bytes: Bytes) -> Option<Record> {
    bytes
        .try_get_u8()
        .ok()
        .filter(|version| *version == VERSION)?;
    let mut fingerprint = Fingerprint::default();
    bytes.try_copy_to_slice(&mut fingerprint.exact).ok()?;
    let mut status = StatusCode::from_u16(bytes.try_get_u16().ok()?).ok()?;
    let mut content = match bytes.try_get_u8().ok()? {
        0 if bytes.is_empty() => None,
        1 => {
            let (headers, trailers) = (get_fields(&mut bytes)?, get_fields(&mut bytes)?);
            bytes
                .try_get_u64()
                .ok()
                .filter(|length| *length == bytes.len() as u64)?;
            Some(Content {
                headers,
                trailers: Some(trailers).filter(|trailers| !trailers.is_empty()),
                body: bytes,
            })
        }
        _ => return None,
    };
    if let Some(Content { headers, .. }) = &mut content {
        fingerprint.meaning = headers.remove(MEANING);
        if let Some(unkept) = headers.get(UNKEPT_STATUS) {
            status = StatusCode::from_bytes(unkept.as_bytes()).ok()?;
            content = None;
        }
    }
    Some(Record {
        fingerprint,
        status,
        content,
    })
}

fn get_fields(bytes: &mut Bytes) -> Option<HeaderMap> {
    let mut fields = HeaderMap::new();
    for _ in 0..bytes.try_get_u32().ok()? {
        let mut text = || {
            let length = bytes.try_get_u32().ok()? as usize;
            (length <= bytes.len()).then(|| bytes.split_to(length))
        };
        let name = HeaderName::from_bytes(&text()?).ok()?;
        fields
            .try_append(name, HeaderValue::from_maybe_shared(text()?).ok()?)
            .ok()?;
    }
    Some(fields)
}

impl Content<HeaderMap, Bytes> {
    pub(super) fn into_response(self, status: StatusCode) -> Response {
        let mut response = Response::new(Body::new(Lookahead::complete(self.body, self.trailers)));
        (*response.status_mut(), *response.headers_mut()) = (status, self.headers);
        response
    }
}

/// What is read and written again reads the same, and no part of a record passes for a whole one.
#[cfg(any(test, fuzzing))]
pub(crate) fn check(bytes: &[u8]) {
    let write = |record: &Record| {
        let content = record.content.as_ref().map(|content| Content {
            headers: &content.headers,
            trailers: content.trailers.as_ref(),
            body: &content.body[..],
        });
        encode(&record.fingerprint, record.status, content)
    };
    let Some(record) = decode(Bytes::copy_from_slice(bytes)) else {
        return;
    };
    let written = write(&record);
    assert_eq!(decode(written.clone()).as_ref().map(write), Some(written));
    assert_eq!(
        decode(Bytes::copy_from_slice(&bytes[..bytes.len() - 1])),
        None
    );
}

/// A record as version 1 writes it: 201, one header, no trailers, and the body `ok`.
#[cfg(any(test, fuzzing))]
pub(crate) const SAMPLE: &[u8] =
    b"\x01ffffffffffffffffffffffffffffffff\x00\xc9\x01\0\0\0\x01\0\0\0\x01a\0\0\0\x01b\0\0\0\0\0\0\0\0\0\0\0\x02ok";

#[cfg(test)]
mod tests {
    use super::*;

    fn exact_only() -> Fingerprint {
        Fingerprint {
            exact: [b'f'; 32],
            meaning: None,
        }
    }

    #[test]
    fn a_record_without_its_response_keeps_the_status_and_both_hashes() {
        let fingerprint = Fingerprint::custom([b'f'; 32], b"mine");
        let status = StatusCode::NETWORK_AUTHENTICATION_REQUIRED;
        let written = encode(&fingerprint, status, None);
        assert!(written.len() <= 512, "`lua/record.lua` has this limit");
        assert_eq!(
            decode(written),
            Some(Record {
                fingerprint,
                status,
                content: None
            })
        );
    }

    #[test]
    fn version_1_is_written_and_read_as_documented() {
        let headers =
            HeaderMap::from_iter([(HeaderName::from_static("a"), HeaderValue::from_static("b"))]);
        let content = Content {
            headers: &headers,
            trailers: None,
            body: &b"ok"[..],
        };
        assert_eq!(
            encode(&exact_only(), StatusCode::CREATED, Some(content)),
            SAMPLE
        );

        let content = Some(Content {
            headers,
            trailers: None,
            body: Bytes::from("ok"),
        });
        assert_eq!(
            decode(Bytes::from(SAMPLE)),
            Some(Record {
                fingerprint: exact_only(),
                status: StatusCode::CREATED,
                content
            })
        );
    }

    #[test]
    fn another_version_is_not_read() {
        assert_eq!(decode([&[2], &SAMPLE[1..]].concat().into()), None);
    }
}
