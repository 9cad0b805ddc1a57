//! What one service hands another so that it can re-enter a hold.

use std::fmt;

/// A secret with which another service can [re-enter a lock](crate::guide::kinds#re-entry-across-services)
/// that you hold. Send it in the [`Pass::HEADER`] header. The other service's layer needs
/// [`accept_passes`](crate::LockLayer::accept_passes).
///
/// It is valid until the guard that issued it is released. Calls that carry the same pass enter one at a
/// time. So a service that calls a third one must send a new pass from its own guard, and not forward this
/// one.
///
/// ```
/// use axum::http::Request;
/// use axum_lock::{Guard, Pass, Rejection};
///
/// async fn checkout(guard: Guard) -> Result<(), Rejection> {
///     let pass = guard.pass().await?;
///     let request = Request::post("http://stock/orders/7/reserve").header(Pass::HEADER, pass.as_str());
///     // Send the request with any client.
///     Ok(())
/// }
/// ```
#[derive(Clone)]
pub struct Pass(String);

impl Pass {
    /// The header that a layer reads passes from.
    pub const HEADER: &str = "lock-pass";

    pub(super) fn new(entries: Vec<String>) -> Self {
        Self(entries.join(","))
    }

    /// The header's value.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pass").finish_non_exhaustive()
    }
}
