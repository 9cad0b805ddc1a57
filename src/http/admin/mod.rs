//! Routes for operators.

mod page;

use std::collections::HashMap;

use axum::extract::{Query, RawQuery, State};
use axum::routing::get;
use axum::{Json, Router};
use http::StatusCode;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::Rejection;
use crate::api::Locks;
use crate::error::Error;
use crate::fleet::Activity;
use crate::name::{LockName, unquote};
use crate::store::LockInfo;

type Params = Query<HashMap<String, String>>;

/// A live [admin page](crate::guide::operations), and JSON routes, that show who holds and awaits what in all processes. They show lock
/// names, routes and host names, so mount them behind your own authentication.
///
/// | Route | Answer |
/// |---|---|
/// | `GET /` | the page |
/// | `GET /overview?search=…` | what the page shows |
/// | `GET /status` | [`Locks::status`]; 503 unless ready |
/// | `GET /locks`, `GET /locks?cursor=…` | a page of [`Locks::list`], with holders and waiters |
/// | `GET /locks?name=…` | [`Locks::who`] for that name |
/// | `DELETE /locks?name=…` | [`Locks::force_release`], if [allowed](Self::allow_force_release). With `&holder=…`, only if that is among its `holders` |
///
/// ```
/// # let locks = axum_lock::Locks::in_memory();
/// let admin = axum_lock::Admin::new(&locks).router();
/// let app: axum::Router = axum::Router::new().nest_service("/admin", admin);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Admin {
    locks: Locks,
    force_release: bool,
}

impl Admin {
    /// Routes that only read.
    pub fn new(locks: &Locks) -> Self {
        Self {
            locks: locks.clone(),
            force_release: false,
        }
    }

    /// Adds the route that frees a lock whoever holds it.
    pub fn allow_force_release(self) -> Self {
        Self {
            force_release: true,
            ..self
        }
    }

    /// The routes, for a router with any state.
    ///
    /// Mount them with [`Router::nest_service`], which serves the page at both `/admin` and `/admin/`.
    /// [`Router::nest`] serves it only at the first.
    pub fn router<S: Clone + Send + Sync + 'static>(self) -> Router<S> {
        let locks = if self.force_release {
            get(list).delete(force_release)
        } else {
            get(list)
        };
        let may_release = self.force_release;
        Router::new()
            .route("/", get(page::serve))
            .route(
                "/overview",
                get(move |locks, params| overview(locks, params, may_release)),
            )
            .route("/status", get(status))
            .route("/locks", locks)
            .with_state(self.locks)
    }
}

async fn status(State(locks): State<Locks>) -> (StatusCode, Json<Value>) {
    let status = locks.status();
    let ready = status.ready.is_ok();
    let reason = status.ready.err().map(|error| error.for_operator());
    let body = json!({
        "ready": ready,
        "reason": reason,
        "warning": status.replication.err().map(|cause| cause.to_string()),
        "client": status.client.to_string(),
        "held": status.held,
        "waiting": status.waiting,
        "names": status.names,
    });
    (
        if ready {
            StatusCode::OK
        } else {
            StatusCode::SERVICE_UNAVAILABLE
        },
        Json(body),
    )
}

async fn overview(
    State(locks): State<Locks>,
    Query(params): Params,
    may_release: bool,
) -> Result<Json<Value>, Rejection> {
    let search = params.get("search").map_or("", |search| unquote(search));
    if search.len() > locks.max_name_len() {
        return Err(Error::NameTooLong(locks.max_name_len()).into());
    }
    let fleet = locks.fleet.overview(&locks.engine, search).await;
    Ok(Json(json!({ "fleet": fleet, "may_release": may_release })))
}

async fn list(
    State(locks): State<Locks>,
    Query(params): Params,
    query: RawQuery,
) -> Result<Json<Value>, Rejection> {
    if params.keys().any(|key| key != "name" && key != "cursor") {
        return Err(Rejection::BadName(
            "the query parameters are `name` and `cursor`".to_owned(),
        ));
    }
    if let Some(typed) = params.get("name") {
        return Ok(Json(
            json!({ "locks": who(&locks, typed, &query).await?, "next": null }),
        ));
    }
    let cursor = params.get("cursor").map(String::as_str);
    let page = match locks.list(cursor).await {
        Err(Error::Unsupported(bad_cursor)) => {
            return Err(Rejection::BadName(bad_cursor.to_owned()));
        }
        page => page?,
    };
    let found = locks
        .fleet
        .describe_page(&locks.engine, &page.locks, cursor.is_none_or(str::is_empty))
        .await?;
    Ok(Json(json!({ "locks": found, "next": page.next })))
}

async fn force_release(
    State(locks): State<Locks>,
    Query(params): Params,
    query: RawQuery,
) -> Result<Json<Value>, Rejection> {
    let name = params
        .get("name")
        .ok_or_else(|| Rejection::BadName("the query parameter `name` is missing".to_owned()))?;
    let released = match find(&locks, name, &query).await? {
        Some(lock)
            if params
                .get("holder")
                .is_some_and(|holder| !lock.holders.contains(holder)) =>
        {
            false
        }
        Some(lock) if lock.name.as_str() == name => locks.force_release(lock.name).await?,
        // The two spellings may be two locks, and freeing the wrong one breaks its exclusion.
        Some(LockInfo { name: held, .. }) => {
            let encoded = utf8_percent_encode(held.as_str(), NON_ALPHANUMERIC);
            return Err(Rejection::BadName(format!(
                "{name:?} is not held, but {held:?} is: to free that one, send ?name={encoded}"
            )));
        }
        None if locks
            .who(name)
            .await?
            .iter()
            .any(|other| other.kind == "permits") =>
        {
            return Err(Rejection::BadName(format!(
                "{name:?} names permits, and only a lock can be released by force"
            )));
        }
        None => false,
    };
    Ok(Json(json!({ "released": released })))
}

/// The lock of the first of the [`spellings`] that is held.
async fn find(locks: &Locks, typed: &str, query: &RawQuery) -> Result<Option<LockInfo>, Error> {
    for name in spellings(locks, typed, query) {
        if let found @ Some(_) = locks.inspect(name).await? {
            return Ok(found);
        }
    }
    Ok(None)
}

/// The uses of the first of the [`spellings`] that has any.
async fn who(locks: &Locks, typed: &str, query: &RawQuery) -> Result<Vec<Activity>, Error> {
    for name in spellings(locks, typed, query) {
        let found = locks.who(name).await?;
        if !found.is_empty() {
            return Ok(found);
        }
    }
    Ok(Vec::new())
}

/// Exactly this name, then the name as it was pasted into the query, and then the one that a template
/// would make of its parts.
fn spellings(locks: &Locks, typed: &str, query: &RawQuery) -> Vec<String> {
    let pasted = query
        .0
        .as_deref()
        .and_then(|query| query.strip_prefix("name="));
    let parts = unquote(typed)
        .split(':')
        .map(|part| LockName::from((part,)).to_string());
    let normal = parts.collect::<Vec<_>>().join(":");
    let others = pasted.into_iter().chain([&*normal]);
    let others = others.filter(|name| *name != typed && name.len() <= locks.max_name_len());
    [typed]
        .into_iter()
        .chain(others)
        .map(str::to_owned)
        .collect()
}
