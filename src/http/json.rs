//! Reading parts of a JSON body without decoding the rest.
//!
//! What is skipped is only checked for its syntax. So a huge number, half of a surrogate pair or
//! deep nesting elsewhere in the body does no harm, and a number keeps all of its digits.

use std::borrow::Cow;
use std::fmt;

use serde::de::{self, Deserializer as _, MapAccess, SeqAccess};
use serde_json::value::RawValue;
use serde_json::{Deserializer, Error};

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// Checks the syntax of a whole body.
pub(super) fn parse(body: &[u8]) -> Result<&RawValue, Error> {
    serde_json::from_str(source(body)?)
}

/// A body's text, whose syntax is still unchecked.
fn source(body: &[u8]) -> Result<&str, Error> {
    let text = str::from_utf8(body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body));
    Ok(text
        .map_err(de::Error::custom)?
        .trim_matches([' ', '\t', '\r', '\n']))
}

/// Every value at a path of one or more object keys and array indexes. There are several if a key is
/// repeated. The first step checks the syntax of the whole body.
pub(super) fn find(
    body: &[u8],
    path: impl IntoIterator<Item: AsRef<str>>,
) -> Result<Vec<&RawValue>, Error> {
    let mut parents = vec![source(body)?];
    let mut found = Vec::new();
    for step in path {
        let step = step.as_ref();
        let index = step.parse::<usize>().ok();
        found.clear();
        for parent in parents {
            for_each_child(parent, |place, child| {
                let is_wanted = match place {
                    Place::Key(key) => text(key).is_some_and(|key| key == step),
                    Place::Index(at) => index == Some(at),
                };
                if is_wanted {
                    found.push(child);
                }
            })?;
        }
        parents = found.iter().map(|value| value.get()).collect();
    }
    Ok(found)
}

/// A string's text, or an integer's digits.
pub(super) fn scalar(value: &RawValue) -> Option<Cow<'_, str>> {
    let digits = value.get().strip_prefix('-').unwrap_or(value.get());
    if digits.bytes().all(|byte| byte.is_ascii_digit()) {
        Some(value.get().into())
    } else {
        text(value)
    }
}

/// `None` unless the value is a string of valid Unicode.
pub(super) fn text(value: &RawValue) -> Option<Cow<'_, str>> {
    let inside = value.get().strip_prefix('"')?.strip_suffix('"')?;
    if inside.contains('\\') {
        serde_json::from_str(value.get()).ok().map(Cow::Owned)
    } else {
        Some(inside.into())
    }
}

/// Where a value is in its parent.
pub(super) enum Place<'a> {
    Key(&'a RawValue),
    Index(usize),
}

/// Visits the members of an object or the elements of an array, and checks the syntax of `parent`.
/// Other values have no children.
pub(super) fn for_each_child<'a>(
    parent: &'a str,
    visit: impl FnMut(Place<'a>, &'a RawValue),
) -> Result<(), Error> {
    let mut deserializer = Deserializer::from_str(parent);
    if parent.starts_with(['{', '[']) {
        deserializer.deserialize_any(Children(visit))?;
    } else {
        deserializer.deserialize_ignored_any(de::IgnoredAny)?;
    }
    deserializer.end()
}

struct Children<F>(F);

impl<'a, F: FnMut(Place<'a>, &'a RawValue)> de::Visitor<'a> for Children<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or an array")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut members: A) -> Result<(), A::Error> {
        while let Some((key, value)) = members.next_entry()? {
            self.0(Place::Key(key), value);
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'a>>(mut self, mut elements: A) -> Result<(), A::Error> {
        let mut index = 0;
        while let Some(element) = elements.next_element()? {
            self.0(Place::Index(index), element);
            index += 1;
        }
        Ok(())
    }
}

/// Wherever `serde_json` reads a whole body, the last value found is the one that it has there.
#[cfg(any(test, fuzzing))]
pub(crate) fn check(body: &[u8]) {
    let whole = serde_json::from_slice::<serde_json::Value>(body);
    assert_eq!(find(body, ["a"]).is_ok(), parse(body).is_ok());
    for path in ["/a", "/0", "/a/0", "/a/a"] {
        let found = find(body, path.split('/').skip(1));
        if let Some(expected) = whole.as_ref().ok().and_then(|whole| whole.pointer(path)) {
            let last = *found.unwrap().last().unwrap();
            assert_eq!(
                &serde_json::from_str::<serde_json::Value>(last.get()).unwrap(),
                expected
            );
            assert_eq!(text(last).as_deref(), expected.as_str());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn oddities_away_from_the_value_do_no_harm() {
        let deep = "[".repeat(100_000) + &"]".repeat(100_000);
        let body = format!(
            "\u{feff}{{\"\\ud83d\": \"\\ud83d\", \"n\": 1e400, \"deep\": {deep}, \"\\u0069d\": [0, {}]}}",
            "9".repeat(40)
        );
        let found = find(body.as_bytes(), ["id", "1"]).unwrap();
        assert_eq!(scalar(found[0]).unwrap(), "9".repeat(40));
    }
}
