//! The extractors `Locked<T>` and `Guard`.

use std::fmt;
use std::ops::{Deref, DerefMut};

use axum::extract::{
    FromRequest, FromRequestParts, OptionalFromRequest, OptionalFromRequestParts, Request,
};
use axum::response::{IntoResponse, Response};
use http::Extensions;
use http::request::Parts;

use super::Rejection;
use super::context::Context;
use super::lockable::{Lockable, UNNAMED};
use crate::engine::{Label, LockRequest};
use crate::error::Error;
use crate::kind::Kind;
use crate::scope::{Guard, Owner};

/// An extractor that runs the extractor `T`, and then takes the locks that its value names.
///
/// The route needs a [`LockLayer`](crate::LockLayer) or an [`IdempotencyLayer`](crate::IdempotencyLayer). Use
/// [`LockLayer::scope`](crate::LockLayer::scope) if it has neither. That layer keeps the locks until the
/// response has ended, even if the handler drops this value.
///
/// ```
/// use axum::{Json, Router, routing::post};
/// use axum_lock::{LockLayer, LockName, Lockable, Locked, Locks};
///
/// #[derive(serde::Deserialize)]
/// struct Transfer { from: u64, to: u64 }
///
/// impl Lockable for Transfer {
///     fn lock_names(&self) -> impl IntoIterator<Item: Into<LockName>> {
///         [("account", self.from), ("account", self.to)]
///     }
/// }
///
/// async fn transfer(Locked(Json(transfer), guard): Locked<Json<Transfer>>) -> String {
///     format!("from {} under token {}", transfer.from, guard.fence())
/// }
///
/// let locks = Locks::in_memory();
/// let app: Router = Router::new().route("/transfers", post(transfer)).layer(LockLayer::scope(&locks));
/// ```
///
/// It also dereferences to `T`. A handler that can go on without the lock extracts `Option<Locked<T>>`,
/// which is `None` if the lock was busy.
///
/// If the value is not [`Lockable`], the compiler says so at the handler:
///
/// ```compile_fail,E0277
/// async fn withdraw(id: axum_lock::Locked<axum::extract::Path<u64>>) {}
/// ```
#[derive(Debug)]
pub struct Locked<T: Lockable>(pub T, pub Guard);

impl<T: Lockable> Locked<T> {
    /// The fencing token, which is valid for each of the locks. See [`Guard::fence`].
    pub fn fence(&self) -> i64 {
        self.1.fence()
    }

    /// The request's owner, to hand to a spawned task.
    pub fn owner(&self) -> &Owner {
        self.1.owner()
    }

    /// The guard. Clone it to keep the locks beyond the response.
    pub fn guard(&self) -> &Guard {
        &self.1
    }

    /// The inner extractor. The locks stay held until the response has ended.
    pub fn into_inner(self) -> T {
        self.0
    }

    async fn take(context: Context, value: T, parts: &Parts) -> Result<Self, Rejection> {
        let settings = &context.scope.owner.engine().settings;
        let label = Label::fixed(std::any::type_name::<T>());
        let mut wanted = LockRequest::new(settings, value.lock_names_in(parts), label);
        if wanted
            .names
            .first()
            .is_some_and(|name| name.as_str() == UNNAMED)
        {
            let fix = format!(
                "the Lockable of {} names no lock: implement lock_names or lock_names_in",
                std::any::type_name::<T>()
            );
            return Err(Rejection::wiring(&parts.extensions, fix));
        }
        wanted.set_kind(
            value
                .permits(parts)
                .map_or_else(|| value.lock_kind(), Kind::Permits),
        );
        Ok(Self(value, context.lock(&wanted, Guard::clone).await?))
    }
}

/// What comes before the inner extractor.
async fn begin(parts: &Parts) -> Result<Context, Rejection> {
    let context = Context::of(&parts.extensions)?;
    context.scope.set_before_handler(true);
    context.read_ahead(&parts.extensions).await?;
    Ok(context)
}

impl<S, T> FromRequestParts<S> for Locked<T>
where
    S: Sync,
    T: FromRequestParts<S, Rejection: Send> + Lockable + Send,
{
    type Rejection = LockedRejection<T::Rejection>;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Self::Rejection> {
        let context = begin(parts).await?;
        let value = T::from_request_parts(parts, state).await;
        let value = value.map_err(LockedRejection::Inner)?;
        Ok(Self::take(context, value, parts).await?)
    }
}

impl<S, T> FromRequest<S> for Locked<T>
where
    S: Sync,
    T: FromRequest<S, Rejection: Send> + Lockable + Send,
{
    type Rejection = LockedRejection<T::Rejection>;

    async fn from_request(request: Request, state: &S) -> Result<Self, Self::Rejection> {
        let (parts, body) = request.into_parts();
        let context = begin(&parts).await?;
        let value = T::from_request(Request::from_parts(parts.clone(), body), state).await;
        let value = value.map_err(LockedRejection::Inner)?;
        Ok(Self::take(context, value, &parts).await?)
    }
}

/// Turns a busy lock into `None`, with which the handler starts.
fn unless_busy<T, R>(
    extracted: Result<T, LockedRejection<R>>,
    context: &Context,
) -> Result<Option<T>, LockedRejection<R>> {
    match extracted {
        Err(LockedRejection::Lock(Rejection::Lock(Error::Busy))) => {
            context.scope.set_before_handler(false);
            Ok(None)
        }
        extracted => extracted.map(Some),
    }
}

impl<S, T> OptionalFromRequestParts<S> for Locked<T>
where
    S: Sync,
    T: FromRequestParts<S, Rejection: Send> + Lockable + Send,
{
    type Rejection = LockedRejection<T::Rejection>;

    async fn from_request_parts(
        parts: &mut Parts,
        state: &S,
    ) -> Result<Option<Self>, Self::Rejection> {
        let context = Context::of(&parts.extensions)?;
        unless_busy(
            <Self as FromRequestParts<S>>::from_request_parts(parts, state).await,
            &context,
        )
    }
}

impl<S, T> OptionalFromRequest<S> for Locked<T>
where
    S: Sync,
    T: FromRequest<S, Rejection: Send> + Lockable + Send,
{
    type Rejection = LockedRejection<T::Rejection>;

    async fn from_request(request: Request, state: &S) -> Result<Option<Self>, Self::Rejection> {
        let context = Context::of(request.extensions())?;
        unless_busy(
            <Self as FromRequest<S>>::from_request(request, state).await,
            &context,
        )
    }
}

impl<T: Lockable> Deref for Locked<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Lockable> DerefMut for Locked<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl Guard {
    /// The guard of the innermost layer or extractor that has taken locks for a request. This is for a
    /// handler that has no extractors, such as tonic's: `Guard::of(request.extensions())`.
    pub fn of(extensions: &Extensions) -> Option<Self> {
        extensions.get::<Context>()?.scope.last_guard()
    }
}

impl<S: Sync> FromRequestParts<S> for Guard {
    type Rejection = Rejection;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Rejection> {
        Self::of(&parts.extensions).ok_or_else(|| {
            let fix = "this handler extracts a Guard, but no layer takes a lock for this request: \
                       add .route_layer(LockLayer::new(&locks, template))";
            Context::miswired(&parts.extensions, fix)
        })
    }
}

/// Why [`Locked`] was not extracted.
#[derive(Debug)]
pub enum LockedRejection<R> {
    /// The inner extractor refused the request.
    Inner(R),
    /// The locks were not taken.
    Lock(Rejection),
}

impl<R> From<Rejection> for LockedRejection<R> {
    fn from(rejection: Rejection) -> Self {
        Self::Lock(rejection)
    }
}

impl<R: IntoResponse> IntoResponse for LockedRejection<R> {
    fn into_response(self) -> Response {
        match self {
            Self::Inner(rejection) => rejection.into_response(),
            Self::Lock(rejection) => rejection.into_response(),
        }
    }
}

impl<R: fmt::Display> fmt::Display for LockedRejection<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Inner(rejection) => rejection.fmt(f),
            Self::Lock(rejection) => rejection.fmt(f),
        }
    }
}

impl<R: std::error::Error> std::error::Error for LockedRejection<R> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Inner(rejection) => rejection.source(),
            Self::Lock(rejection) => rejection.source(),
        }
    }
}
