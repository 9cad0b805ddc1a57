//! For whom a call takes its locks when it names no owner.

use std::sync::Arc;

use super::chain::Scope;
use super::guard::Guard;
use super::owner::Owner;
use super::take::{Asker, take};
use crate::engine::{AcquireError, Engine, LockRequest, Purpose};

/// Takes locks for the request or the `run` around the code that polls this, or else for a new owner.
pub(crate) async fn take_for_caller(
    engine: &Arc<Engine>,
    request: &LockRequest,
) -> Result<Guard, AcquireError> {
    let scope = Scope::current_for(engine, &request.names);
    let owner = match &scope {
        Some(scope) if needs_deputy(scope, request) => scope.owner.deputy(),
        Some(scope) => scope.owner.clone(),
        None => Owner::of(engine.clone()),
    };
    let asker = Asker {
        owner: &owner,
        scope: scope.as_deref(),
        names_owner: false,
    };
    take(request, asker).await
}

/// An owner has one lease on a name. But two of its branches may each have a permit, and one may wait
/// for the result of another's claim, so the second of them gets a deputy of the owner.
fn needs_deputy(scope: &Scope, request: &LockRequest) -> bool {
    let is_shared = request.purpose == Purpose::Claim || request.kind.permit_limit().is_some();
    is_shared
        && request
            .names
            .iter()
            .any(|name| scope.owner.has(name) && !scope.encloses(name))
}
