//! The pieces in which a sender's signature is described.

use base64::Engine;
use base64::engine::general_purpose::{GeneralPurpose, STANDARD_PAD_INDIFFERENT};
use http::HeaderName;

use crate::http::template::{self, Piece};

pub(super) const BASE64: GeneralPurpose = STANDARD_PAD_INDIFFERENT;

/// How a signature is written.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Encoding {
    /// Hexadecimal, in either case.
    Hex,
    /// Standard base64, padded or not.
    Base64,
}

impl Encoding {
    pub(super) fn decode(self, text: &str) -> Option<Vec<u8>> {
        match self {
            Self::Hex => hex::decode(text).ok(),
            Self::Base64 => BASE64.decode(text).ok(),
        }
    }
}

/// Where a sender puts the time of a delivery, in Unix seconds or milliseconds.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Timestamp {
    /// In the header of this name.
    Header(&'static str),
    /// In the signature's header, after this prefix, such as `t=`.
    Field(&'static str),
    /// In a JSON body, at this RFC 6901 pointer.
    Json(&'static str),
}

/// A piece of the text that is signed.
#[derive(Clone, PartialEq)]
pub(super) enum Signed {
    Text(String),
    Header(HeaderName),
    Timestamp,
    Method,
    Url,
    Body,
}

#[track_caller]
pub(super) fn signed_text(text: &str) -> Vec<Signed> {
    let piece = |piece| match piece {
        Piece::Text(text) => Ok(Signed::Text(text)),
        Piece::Header(name) => Ok(Signed::Header(name)),
        Piece::Param(name) if name.eq_ignore_ascii_case("timestamp") => Ok(Signed::Timestamp),
        Piece::Param(name) if name.eq_ignore_ascii_case("method") => Ok(Signed::Method),
        Piece::Param(name) if name.eq_ignore_ascii_case("url") => Ok(Signed::Url),
        Piece::Param(name) if name.eq_ignore_ascii_case("body") => Ok(Signed::Body),
        _ => Err("it may have only {body}, {timestamp}, {method}, {url} and {header.name}".into()),
    };
    match template::parse(text).and_then(|pieces| pieces.into_iter().map(piece).collect()) {
        Ok(pieces) => pieces,
        Err(problem) => panic!("the signed text {text:?} is malformed: {problem}"),
    }
}

#[track_caller]
pub(super) fn header_name(name: &str) -> HeaderName {
    match name.trim().parse() {
        Ok(name) => name,
        Err(_) => panic!("{name:?} is not a header name"),
    }
}

#[track_caller]
pub(super) fn json_pointer(pointer: &str) -> String {
    assert!(
        pointer.starts_with('/'),
        "the JSON pointer {pointer:?} must start with `/`, as in /event/id"
    );
    pointer.to_owned()
}
