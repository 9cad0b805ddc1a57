//! The parameters of a request's route.

use axum::extract::rejection::RawPathParamsRejection;
use axum::extract::{FromRequestParts, MatchedPath, RawPathParams};
use futures_util::FutureExt;
use http::request::Parts;

/// Reads a path parameter where there is no extractor: in a layer's closure, or in
/// [`Lockable::lock_names_in`](crate::Lockable::lock_names_in).
///
/// ```
/// use axum_lock::{LockLayer, PathParams};
///
/// # let locks = axum_lock::Locks::in_memory();
/// let layer = LockLayer::from_fn(&locks, |parts| Some(("user", parts.path_param("name")?.to_lowercase())));
/// ```
pub trait PathParams {
    /// The parameter's value, percent-decoded. `None` if the route has no such parameter.
    fn path_param(&self, name: &str) -> Option<String>;
}

impl PathParams for Parts {
    fn path_param(&self, name: &str) -> Option<String> {
        // axum gives the parameters only to someone who may change the parts.
        let (mut copy, ()) = http::Request::new(()).into_parts();
        copy.extensions = self.extensions.clone();
        let params = raw_params(&mut copy)?.ok()?;
        let (_, value) = params.iter().find(|(key, _)| *key == name)?;
        Some(value.to_owned())
    }
}

pub(super) fn raw_params(
    parts: &mut Parts,
) -> Option<Result<RawPathParams, RawPathParamsRejection>> {
    RawPathParams::from_request_parts(parts, &()).now_or_never()
}

/// Whether axum is sending the request to a fallback. `Router::layer` runs for those too.
pub(super) fn is_unrouted(parts: &mut Parts) -> bool {
    // Under `nest_service` the route is in a private extension, which only its name gives away.
    // It decides no more than whether a refusal is 404 or 500.
    parts.extensions.get::<MatchedPath>().is_none()
        && matches!(raw_params(parts), Some(Ok(_)))
        && !format!("{:?}", parts.extensions).contains("MatchedNestedPath")
}
