//! Values that name their locks, and the extractors that wrap them.

use http::request::Parts;

use crate::kind::Kind;
use crate::name::LockName;

/// What a value names if its type implements neither method.
pub(super) const UNNAMED: &str = "%%unnamed";

/// A value that names the locks needed to handle it. See [`Locked`](crate::Locked).
///
/// Implement [`lock_names`](Self::lock_names) if the value is enough to name them, and otherwise
/// [`lock_names_in`](Self::lock_names_in). Either all of the locks are taken or none. If a value names
/// no lock, the request gets 400.
///
/// It is already implemented for axum's extractors around a `Lockable` value. For the extractors of
/// axum-extra and axum-valid, enable the feature `axum-extra`, `validator` or `garde`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not say which locks it needs",
    label = "`Locked` needs this to implement `Lockable`",
    note = "implement `Lockable::lock_names` for your own type; for a bare id, wrap it as in `struct AccountId(u64)`",
    note = "for a wrapper from axum-extra or axum-valid, enable the `axum-extra`, `validator` or `garde` feature of axum-lock"
)]
pub trait Lockable {
    /// Returns the names of the locks, from the value alone.
    fn lock_names(&self) -> impl IntoIterator<Item: Into<LockName>> {
        [UNNAMED]
    }

    /// Returns the names, from the value and the rest of the request: its extensions, its headers and its
    /// [path parameters](crate::PathParams).
    ///
    /// ```
    /// use axum::http::request::Parts;
    /// use axum_lock::{LockName, Lockable};
    ///
    /// #[derive(Clone)]
    /// struct Tenant(u64);
    /// struct Withdrawal { account: u64 }
    ///
    /// impl Lockable for Withdrawal {
    ///     fn lock_names_in(&self, request: &Parts) -> impl IntoIterator<Item: Into<LockName>> {
    ///         request.extensions.get::<Tenant>().map(|tenant| ("account", tenant.0, self.account))
    ///     }
    /// }
    /// ```
    fn lock_names_in(&self, request: &Parts) -> impl IntoIterator<Item: Into<LockName>> {
        _ = request;
        self.lock_names()
    }

    /// The kind of lock to take on them.
    fn lock_kind(&self) -> Kind {
        Kind::Plain
    }

    /// Return a limit to take one of that many [permits](crate::Acquire::permits) instead of a lock.
    fn permits(&self, request: &Parts) -> Option<u32> {
        _ = request;
        None
    }
}

macro_rules! lockable_by_content {
    ($($wrapper:ty $(where $other:ident)?),+) => {$(
        impl<T: Lockable, $($other)?> Lockable for $wrapper {
            fn lock_names(&self) -> impl IntoIterator<Item: Into<LockName>> {
                T::lock_names(self)
            }

            fn lock_names_in(&self, request: &Parts) -> impl IntoIterator<Item: Into<LockName>> {
                T::lock_names_in(self, request)
            }

            fn lock_kind(&self) -> Kind {
                T::lock_kind(self)
            }

            fn permits(&self, request: &Parts) -> Option<u32> {
                T::permits(self, request)
            }
        }
    )+};
}

lockable_by_content!(
    axum::extract::Path<T>,
    axum::extract::Query<T>,
    axum::Json<T>,
    axum::Form<T>,
    axum::Extension<T>,
    std::sync::Arc<T>
);

#[cfg(feature = "axum-extra")]
lockable_by_content!(
    axum_extra::extract::Cached<T>,
    axum_extra::extract::Form<T>,
    axum_extra::extract::Query<T>,
    axum_extra::extract::WithRejection<T, R> where R
);

#[cfg(feature = "validator")]
lockable_by_content!(axum_valid::Valid<T>, axum_valid::ValidEx<T>);

#[cfg(feature = "garde")]
lockable_by_content!(axum_valid::Garde<T>);
