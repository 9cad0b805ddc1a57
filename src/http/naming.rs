//! Finding a request's lock names.

use std::fmt;
use std::sync::Arc;

use axum::extract::rejection::RawPathParamsRejection;
use axum::extract::{MatchedPath, RawPathParams};
use http::request::Parts;

use super::Rejection;
use super::json;
use super::params::{is_unrouted, raw_params};
use super::template::{self, Piece};
use crate::name::{LockName, RESERVED, push_part};

type NameFn = dyn Fn(&Parts) -> Option<LockName> + Send + Sync;

type ValueFn = dyn Fn(&Parts) -> Option<String> + Send + Sync;

/// A closure that fills the placeholder of this name.
#[derive(Clone)]
pub(super) struct Value(pub(super) String, pub(super) Arc<ValueFn>);

/// What a name can be made from.
pub(super) struct Sources<'a> {
    pub(super) parts: &'a mut Parts,
    /// Empty unless a naming [needs](Naming::needs_body) it.
    pub(super) body: &'a [u8],
    pub(super) values: &'a [Value],
    pub(super) max_len: usize,
}

/// One way to make a name.
#[derive(Clone)]
pub(super) enum Naming {
    Template(Vec<Piece>),
    PerRoute,
    Closure(Arc<NameFn>),
}

impl Naming {
    #[track_caller]
    pub(super) fn template(text: &str) -> Self {
        assert!(
            !text.starts_with(RESERVED),
            "lock names that start with `{RESERVED}` are reserved"
        );
        match template::parse(text) {
            Ok(pieces) => Self::Template(pieces),
            Err(problem) => panic!("the lock template {text:?} is malformed: {problem}"),
        }
    }

    pub(super) fn needs_body(&self) -> bool {
        let is_json = |piece: &Piece| matches!(piece, Piece::Json(_));
        matches!(self, Self::Template(pieces) if pieces.iter().any(is_json))
    }

    pub(super) fn has_placeholder(&self, name: &str) -> bool {
        matches!(self, Self::Template(pieces) if pieces.contains(&Piece::Param(name.to_owned())))
    }

    pub(super) fn name(&self, sources: &mut Sources<'_>) -> Result<LockName, Rejection> {
        match self {
            Self::Template(pieces) => {
                let mut name = String::with_capacity(64);
                for piece in pieces {
                    sources.push(piece, &mut name)?;
                }
                Ok(name.into())
            }
            Self::PerRoute => per_route(sources.parts, sources.max_len),
            Self::Closure(name) => name(sources.parts).ok_or_else(|| {
                Rejection::BadName(
                    "the request lacks a value that the lock's name needs".to_owned(),
                )
            }),
        }
    }
}

impl fmt::Debug for Naming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Template(pieces) => pieces.fmt(f),
            Self::PerRoute => f.write_str("PerRoute"),
            Self::Closure(_) => f.write_str("Closure"),
        }
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Sources<'_> {
    fn push(&mut self, piece: &Piece, name: &mut String) -> Result<(), Rejection> {
        let max_len = self.max_len;
        match piece {
            Piece::Text(text) => {
                name.push_str(text);
                Ok(())
            }
            Piece::Param(param) => match self.values.iter().rfind(|value| value.0 == *param) {
                Some(Value(_, find)) => {
                    let value = find(self.parts).map(Ok);
                    push_one(
                        name,
                        value,
                        max_len,
                        format_args!("the request's `{param}`"),
                    )
                }
                None => self.push_path_param(param, name),
            },
            Piece::Header(header) => {
                let values = self.parts.headers.get_all(header).iter();
                let values =
                    values.map(|value| str::from_utf8(value.as_bytes()).or(Err("is not UTF-8")));
                push_one(name, values, max_len, format_args!("the header `{header}`"))
            }
            Piece::Query(param) => {
                let query = self.parts.uri.query().unwrap_or_default();
                let values = form_urlencoded::parse(query.as_bytes())
                    .filter(|(key, _)| key == param)
                    .map(|(_, value)| Ok(value));
                push_one(
                    name,
                    values,
                    max_len,
                    format_args!("the query parameter `{param}`"),
                )
            }
            Piece::Json(path) => {
                let values = json::find(self.body, path.split('.')).map_err(|error| {
                    Rejection::BadName(format!("the body is not JSON: {error}"))
                })?;
                let values = values
                    .into_iter()
                    .map(|value| json::scalar(value).ok_or("is neither a string nor an integer"));
                push_one(
                    name,
                    values,
                    max_len,
                    format_args!("the body's field `{path}`"),
                )
            }
        }
    }

    fn push_path_param(&mut self, param: &str, name: &mut String) -> Result<(), Rejection> {
        let params = path_params(self.parts)?;
        let mut values = params
            .iter()
            .filter(|(key, _)| *key == param)
            .map(|(_, value)| Ok(value))
            .peekable();
        if values.peek().is_none() {
            let known: Vec<_> = params.iter().map(|(key, _)| key).collect();
            let fix = format!(
                "the lock's template uses {{{param}}}, but the route has only {known:?} here: correct \
                 the name, write {{query.{param}}} or {{json.{param}}}, give it with .value({param:?}, ..), \
                 or put the layer on the route with route_layer"
            );
            return Err(misplaced(self.parts, fix));
        }
        push_one(
            name,
            values,
            self.max_len,
            format_args!("the path parameter `{param}`"),
        )
    }
}

/// `route:`, the matched route with its parameters left out, and then their values.
fn per_route(parts: &mut Parts, max_len: usize) -> Result<LockName, Rejection> {
    let params = path_params(parts)?;
    let Some(route) = parts.extensions.get::<MatchedPath>() else {
        return Err(misplaced(
            parts,
            "LockLayer::per_route sees no route here: put it inside the nested service".to_owned(),
        ));
    };
    // Braces would be a hash tag, and put all of the route's locks in one slot.
    let mut name = String::from("route:");
    name.extend(
        route
            .as_str()
            .split(['{', '}'])
            .step_by(2)
            .flat_map(|text| [text, "*"]),
    );
    name.pop();
    for (param, value) in &params {
        name.push(':');
        push_one(
            &mut name,
            [Ok(value)],
            max_len,
            format_args!("the path parameter `{param}`"),
        )?;
    }
    Ok(name.into())
}

/// Appends the value that all of `values` spell. An error says what is wrong with one.
fn push_one(
    name: &mut String,
    values: impl IntoIterator<Item = Result<impl AsRef<str>, &'static str>>,
    max_len: usize,
    source: fmt::Arguments<'_>,
) -> Result<(), Rejection> {
    let bad = |problem: &str| Rejection::BadName(format!("{source} {problem}"));
    let (start, mut end) = (name.len(), None);
    for value in values {
        push_part(name, value.map_err(bad)?.as_ref()).map_err(|_| bad("is empty"))?;
        let end = *end.get_or_insert(name.len());
        if name.len() > end && name[start..end] != name[end..] {
            return Err(bad("is repeated with different values"));
        }
        name.truncate(end);
    }
    match end {
        None => Err(bad("is missing")),
        Some(end) if end > max_len => Err(bad(&format!(
            "makes the lock name longer than {max_len} bytes"
        ))),
        Some(_) => Ok(()),
    }
}

fn path_params(parts: &mut Parts) -> Result<RawPathParams, Rejection> {
    match raw_params(parts) {
        Some(Ok(params)) => Ok(params),
        Some(Err(RawPathParamsRejection::InvalidUtf8InPathParam(error))) => {
            Err(Rejection::BadName(error.body_text()))
        }
        _ => Err(Rejection::wiring(
            &parts.extensions,
            "this LockLayer runs before routing, so it sees no path parameters: mount it with \
             route_layer or Router::layer instead of around the Router",
        )),
    }
}

fn misplaced(parts: &mut Parts, fix: String) -> Rejection {
    if is_unrouted(parts) {
        Rejection::NoRoute
    } else {
        Rejection::wiring(&parts.extensions, fix)
    }
}
