//! Lock names, and the one function that turns outside text into a part of one.

use std::fmt::{self, Display, Write};
use std::sync::Arc;

use uuid::Uuid;

/// Starts the names that the crate keeps for itself. No part can spell it, since `%` is escaped.
pub(crate) const RESERVED: &str = "%%";

/// What a stored name is for. Each but a lock's has a reserved prefix, so they cannot meet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Lock,
    Permits,
    Once,
    /// The claim and the record of an idempotent request.
    Request,
}

impl Space {
    pub(crate) const ALL: [Self; 4] = [Self::Lock, Self::Permits, Self::Once, Self::Request];

    fn prefix(self) -> &'static str {
        match self {
            Self::Lock => "",
            Self::Permits => "%%permits:",
            Self::Once => "%%result:",
            // Release 0.1.0 chose this prefix.
            Self::Request => "%%once:",
        }
    }

    pub(crate) fn name_for(self, name: &(impl Display + ?Sized)) -> LockName {
        format!("{}{name}", self.prefix()).into()
    }

    /// A stored name's space, and the name that the application gave.
    pub(crate) fn of(stored: &LockName) -> (Self, &str) {
        [Self::Permits, Self::Once, Self::Request]
            .into_iter()
            .find_map(|space| Some((space, stored.as_str().strip_prefix(space.prefix())?)))
            .unwrap_or((Self::Lock, stored.as_str()))
    }
}

/// The [name of a lock](crate::guide::names). Make one from a string or from a tuple.
///
/// A string is used exactly as it is. A tuple's elements are normalised and escaped, and then joined with
/// `:`. Always put ids in a tuple. Then `7` and `007` are the same lock, and a job gets the same name as a
/// template such as `"account:{id}"`.
///
/// ```
/// use axum_lock::LockName;
///
/// assert_eq!(LockName::from(("account", "+007")), LockName::from("account:7"));
/// assert_eq!(LockName::from(("user", "a:b")).as_str(), "user:a%3Ab");
/// ```
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LockName(Arc<str>);

impl LockName {
    /// The name, without the key prefix.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// An empty part makes the whole name empty, and taking that lock is an error.
    fn from_parts(parts: &[&dyn Display]) -> Self {
        let mut name = String::with_capacity(64);
        let mut text = String::with_capacity(40);
        for part in parts {
            if !name.is_empty() {
                name.push(':');
            }
            text.clear();
            if write!(text, "{part}").is_err() || push_part(&mut name, &text).is_err() {
                return Self::from("");
            }
        }
        Self::from(name)
    }
}

impl From<&str> for LockName {
    fn from(name: &str) -> Self {
        Self(name.into())
    }
}

impl From<String> for LockName {
    fn from(name: String) -> Self {
        Self(name.into())
    }
}

impl From<&String> for LockName {
    fn from(name: &String) -> Self {
        name.as_str().into()
    }
}

impl From<&Self> for LockName {
    fn from(name: &Self) -> Self {
        name.clone()
    }
}

macro_rules! from_tuple {
    ($($part:ident $index:tt),+) => {
        impl<$($part: Display),+> From<($($part,)+)> for LockName {
            fn from(parts: ($($part,)+)) -> Self {
                Self::from_parts(&[$(&parts.$index),+])
            }
        }
    };
}

from_tuple!(A 0);
from_tuple!(A 0, B 1);
from_tuple!(A 0, B 1, C 2);
from_tuple!(A 0, B 1, C 2, D 3);
from_tuple!(A 0, B 1, C 2, D 3, E 4);
from_tuple!(A 0, B 1, C 2, D 3, E 4, F 5);

impl Display for LockName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Debug for LockName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

/// A part held nothing but spaces or quotes.
#[derive(Debug)]
pub(crate) struct EmptyPart;

/// Appends `part` to `name` in its one spelling.
///
/// Merging two locks costs some waiting, while splitting one lets two holders in. So every
/// spelling that a handler might read as the same value comes out the same.
pub(crate) fn push_part(name: &mut String, part: &str) -> Result<(), EmptyPart> {
    let part = unquote(part);
    if part.is_empty() {
        return Err(EmptyPart);
    }
    if push_integer(name, part) {
        return Ok(());
    }
    if let Ok(uuid) = Uuid::try_parse(part) {
        // Thirty-two decimal digits are both a UUID and an integer, so those two must agree.
        let mut buffer = Uuid::encode_buffer();
        if !push_integer(name, uuid.simple().encode_lower(&mut buffer)) {
            name.push_str(uuid.hyphenated().encode_lower(&mut buffer));
        }
        return Ok(());
    }
    if is_ulid(part) {
        name.push_str(&part.to_ascii_uppercase());
    } else if is_object_id(part) || is_email(part) {
        push_escaped(name, &part.to_lowercase());
    } else {
        push_escaped(name, part);
    }
    Ok(())
}

/// Twenty-six digits of Crockford's base 32 that fit in 128 bits.
fn is_ulid(part: &str) -> bool {
    let is_digit = |byte: u8| byte.is_ascii_alphanumeric() && !b"ILOUilou".contains(&byte);
    part.len() == 26
        && part.starts_with(|first| ('0'..='7').contains(&first))
        && part.bytes().all(is_digit)
}

/// MongoDB's twelve bytes, in hexadecimal.
fn is_object_id(part: &str) -> bool {
    part.len() == 24 && part.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn is_email(part: &str) -> bool {
    part.rsplit_once('@')
        .is_some_and(|(user, domain)| !user.is_empty() && domain.contains('.'))
}

/// Strips the spaces around `text`, and one pair of double quotes.
pub(crate) fn unquote(text: &str) -> &str {
    let text = text.trim();
    let inside = text
        .strip_prefix('"')
        .and_then(|rest| rest.strip_suffix('"'));
    inside.map_or(text, str::trim)
}

fn push_integer(name: &mut String, part: &str) -> bool {
    let digits = part.strip_prefix(['+', '-']).unwrap_or(part);
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return false;
    }
    match digits.trim_start_matches('0') {
        "" => name.push('0'),
        digits => {
            if part.starts_with('-') {
                name.push('-');
            }
            name.push_str(digits);
        }
    }
    true
}

fn push_escaped(name: &mut String, mut text: &str) {
    let special = |byte: u8| matches!(byte, b'%' | b':' | b'{' | b'}') || byte.is_ascii_control();
    while let Some(at) = text.bytes().position(special) {
        name.push_str(&text[..at]);
        name.push_str(percent_encoding::percent_encode_byte(text.as_bytes()[at]));
        text = &text[at + 1..];
    }
    name.push_str(text);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn part(text: &str) -> String {
        LockName::from((text,)).to_string()
    }

    #[test]
    fn spellings_of_one_integer_agree() {
        for text in [
            "7",
            "007",
            "+7",
            " 7\t",
            "\"7\"",
            "00000000000000000000000000000007",
        ] {
            assert_eq!(part(text), "7", "{text:?}");
        }
        assert_eq!([part("-0"), part("-07"), part("+")], ["0", "-7", "+"]);
    }

    #[test]
    fn spellings_of_one_uuid_agree() {
        let mut rng = fastrand::Rng::with_seed(1);
        let decimal = 0x1234_5678_9012_3456_7890_1234_5678_9012;
        for bits in (0..100).map(|_| rng.u128(..)).chain([0, decimal]) {
            let id = Uuid::from_u128(bits);
            let forms = [
                id.simple().to_string(),
                id.braced().to_string(),
                id.urn().to_string(),
                id.to_string().to_uppercase(),
            ];
            for form in forms {
                assert_eq!(part(&form), part(&id.to_string()), "{form}");
            }
        }
    }

    #[test]
    fn ids_that_ignore_case_are_spelled_as_their_libraries_print_them() {
        for id in [
            "01ARZ3NDEKTSV4RRFFQ69G5FAV",
            "65f1c0ffee0123456789abcd",
            "änn@example.com",
        ] {
            assert_eq!(
                [part(&id.to_lowercase()), part(&id.to_uppercase())],
                [id, id]
            );
        }
        for id in ["cus_NffrFeUfNV2Hib", "81arz3ndektsv4rrffq69g5fav", "@Ann.B"] {
            assert_eq!(part(id), id);
        }
    }

    #[test]
    fn a_part_adds_no_separator_tag_or_control() {
        assert_eq!(part("Ann:{x}\n%é"), "Ann%3A%7Bx%7D%0A%25é");
        assert!(!part("%%fence").starts_with(RESERVED));
    }

    #[test]
    fn an_empty_part_empties_the_name() {
        assert_eq!(LockName::from(("cart", " ", 7)).as_str(), "");
    }
}
