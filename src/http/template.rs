//! Templates such as `account:{id}`.

use http::HeaderName;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Piece {
    Text(String),
    Param(String),
    Header(HeaderName),
    Query(String),
    /// Object keys and array indexes, separated by dots.
    Json(String),
}

/// Splits a template into text and placeholders. `{{` and `}}` are literal braces.
pub(super) fn parse(template: &str) -> Result<Vec<Piece>, String> {
    let (mut pieces, mut text, mut rest) = (Vec::new(), String::new(), template);
    while let Some(at) = rest.find(['{', '}']) {
        text.push_str(&rest[..at]);
        let (brace, after) = rest[at..].split_at(1);
        if let Some(after) = after.strip_prefix(brace) {
            text.push_str(brace);
            rest = after;
            continue;
        }
        if brace == "}" {
            return Err("a `}` closes nothing; write `}}` for a literal brace".to_owned());
        }
        let (inside, after) = after
            .split_once('}')
            .ok_or("a `{` is never closed; write `{{` for a literal brace")?;
        if !text.is_empty() {
            pieces.push(Piece::Text(std::mem::take(&mut text)));
        }
        pieces.push(placeholder(inside.trim())?);
        rest = after;
    }
    text.push_str(rest);
    if !text.is_empty() {
        pieces.push(Piece::Text(text));
    }
    if template.trim().is_empty() {
        Err("it is empty".to_owned())
    } else {
        Ok(pieces)
    }
}

fn placeholder(inside: &str) -> Result<Piece, String> {
    let unknown = || {
        format!(
            "`{{{inside}}}` is not `{{parameter}}`, `{{header.name}}`, `{{query.name}}` or `{{json.field}}`"
        )
    };
    let is_word = |text: &str| {
        !text.is_empty()
            && !text.contains(|letter: char| letter.is_whitespace() || "{*".contains(letter))
    };
    let Some((source, name)) = inside.split_once('.') else {
        // A wildcard may be spelled as it is in the route.
        let name = inside.strip_prefix('*').unwrap_or(inside);
        if !is_word(name) || name.contains([':', '/']) {
            return Err(unknown());
        }
        return Ok(Piece::Param(name.to_owned()));
    };
    let name = name.trim();
    match source.trim().to_ascii_lowercase().as_str() {
        "header" | "metadata" => name
            .parse()
            .map(Piece::Header)
            .map_err(|_| format!("{name:?} is not a header name")),
        "query" if is_word(name) => Ok(Piece::Query(name.to_owned())),
        "json" if name.contains('[') => Err(format!(
            "`{{{inside}}}` has a `[`; write an index after a dot, as in `{{json.items.0.id}}`"
        )),
        "json" if name.split('.').all(is_word) => Ok(Piece::Json(name.to_owned())),
        _ => Err(unknown()),
    }
}

/// A template that parses means the same when it is written out again.
#[cfg(any(test, fuzzing))]
pub(crate) fn check(template: &str) {
    let Ok(pieces) = parse(template) else { return };
    let write = |piece: &Piece| match piece {
        Piece::Text(text) => text.replace('{', "{{").replace('}', "}}"),
        Piece::Param(name) => format!("{{{name}}}"),
        Piece::Header(name) => format!("{{header.{name}}}"),
        Piece::Query(name) => format!("{{query.{name}}}"),
        Piece::Json(path) => format!("{{json.{path}}}"),
    };
    assert_eq!(
        parse(&pieces.iter().map(write).collect::<String>()),
        Ok(pieces)
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_and_spacing_in_a_placeholder_do_not_matter() {
        assert_eq!(
            parse("a:{ Header.X-Cart }:{ *rest }"),
            parse("a:{header.x-cart}:{rest}")
        );
    }

    #[test]
    fn doubled_braces_make_a_hash_tag() {
        let text = |text: &str| Piece::Text(text.to_owned());
        assert_eq!(
            parse("a:{{{id}}}"),
            Ok(vec![text("a:{"), Piece::Param("id".to_owned()), text("}")])
        );
    }

    #[test]
    fn malformed_templates_are_refused() {
        for template in [
            "",
            " ",
            "a:{id",
            "a:id}",
            "a:{}",
            "{:id}",
            "{cookie.id}",
            "{json.a..b}",
            "{json.a[0]}",
            "{header.}",
            "{header.a b}",
            "{a{b}",
        ] {
            assert!(parse(template).is_err(), "{template:?}");
        }
    }
}
