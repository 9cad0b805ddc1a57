//! The `Idempotency-Key` header.

use http::HeaderMap;

use crate::http::Rejection;

pub(super) const MAX_KEY_LEN: usize = 255;

pub(super) fn from_headers(headers: &HeaderMap) -> Result<Option<String>, Rejection> {
    let mut found = None;
    for value in headers.get_all("idempotency-key") {
        let key = parse(value.as_bytes()).map_err(bad)?;
        if *found.get_or_insert_with(|| key.clone()) != key {
            return Err(bad("is repeated with different values"));
        }
    }
    Ok(found)
}

pub(super) fn bad(problem: &str) -> Rejection {
    Rejection::BadKey(format!("the header `Idempotency-Key` {problem}"))
}

/// Reads an RFC 8941 string, whose parameters mean nothing here, or the same text bare.
fn parse(value: &[u8]) -> Result<String, &'static str> {
    let value = value.trim_ascii();
    if !value.iter().all(|byte| matches!(byte, b' '..=b'~')) {
        return Err("must be printable ASCII");
    }
    let mut letters = value.iter().copied().map(char::from).peekable();
    let mut key = String::new();
    if letters.next_if_eq(&'"').is_none() {
        key.extend(letters);
    } else {
        loop {
            match letters.next().ok_or("has no closing quote")? {
                '"' if letters.peek().is_none_or(|next| *next == ';') => break,
                '"' => return Err("has text after its closing quote"),
                '\\' => key.push(
                    letters
                        .next_if(|next| matches!(next, '"' | '\\'))
                        .ok_or("has a bad escape")?,
                ),
                letter => key.push(letter),
            }
        }
    }
    match key.len() {
        0 => Err("is empty"),
        1..=MAX_KEY_LEN => Ok(key),
        _ => Err("is longer than 255 characters"),
    }
}

/// A key that is accepted is within the limit, and is the same key when it is quoted.
#[cfg(any(test, fuzzing))]
pub(crate) fn check(value: &[u8]) {
    let Ok(key) = parse(value) else { return };
    assert!((1..=MAX_KEY_LEN).contains(&key.len()));
    let quoted = format!("\"{}\"", key.replace('\\', "\\\\").replace('"', "\\\""));
    assert_eq!(parse(quoted.as_bytes()).as_ref(), Ok(&key));
    assert_eq!(parse((quoted + ";v=1").as_bytes()), Ok(key));
}
