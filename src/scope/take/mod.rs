//! Taking a request's names for an owner: all of them, or none.

mod deadlock;
mod one;
mod outage;
mod set;
mod taking;

use tracing::Instrument;

pub(crate) use self::taking::Asker;
use self::taking::Taking;
use super::chain::{Raised, Scope};
use super::guard::Guard;
use crate::engine::{AcquireError, LockRequest, WaitMeter};
use crate::error::Error;
use crate::kind::Kind;

/// Takes all of a [`LockRequest`]'s names, or none.
pub(crate) async fn take(request: &LockRequest, asker: Asker<'_>) -> Result<Guard, AcquireError> {
    let meter = WaitMeter::start(&request.label);
    let names = &request.names;
    let span = tracing::debug_span!("lock", ?names, kind = %request.kind);
    let taking = Taking::new(request, asker);
    let mut result = taking.take_all().instrument(span).await;
    if let (Err(AcquireError::Refused(error @ Error::Busy)), Kind::Permits(_)) =
        (&mut result, request.kind)
    {
        *error = Error::NoPermit;
    }
    match &mut result {
        Ok(guard) => guard.meter = meter.granted(names, guard.fence()),
        Err(AcquireError::Recorded(_)) => meter.replayed(),
        Err(AcquireError::Refused(error)) => meter.refused(names, error),
    }
    result
}

impl Taking<'_> {
    async fn take_all(&self) -> Result<Guard, AcquireError> {
        self.check()?;
        match &self.request.names[..] {
            [name] if self.request.waits_out_outage => self.take_despite_outage(name).await,
            [name] => self.take_unless_deadlocked(name, self).await,
            _ => Box::pin(self.take_set()).await,
        }
    }
}

impl Scope {
    pub(super) async fn take_for_layer(
        &self,
        request: &LockRequest,
    ) -> Result<Guard, AcquireError> {
        let _acquiring = Raised::new(&self.request_state().acquiring);
        let _unfinished = Raised::new(&self.owner.engine().unfinished);
        let guard = take(
            request,
            Asker {
                owner: &self.owner,
                scope: Some(self),
                names_owner: true,
            },
        )
        .await?;
        if self.is_persistent()
            && let Some(longest_hold) = self.longest_hold
        {
            self.owner.restart_claims(longest_hold);
        }
        Ok(guard)
    }

    /// Takes locks for a layer or an extractor, and keeps them until [`Self::remove_guards`]. Returns
    /// what `look` makes of the guard.
    pub(crate) async fn take_and_keep<T>(
        &self,
        request: &LockRequest,
        look: fn(&Guard) -> T,
    ) -> Result<T, Error> {
        let guard = self.take_for_layer(request).await?;
        let seen = look(&guard);
        self.keep(guard);
        Ok(seen)
    }
}
