//! Making one name's fencing token good for another name, as a set needs.

use std::sync::Arc;

use futures_util::future::try_join;

use super::fairness::Streak;
use super::lease::Lease;
use super::shared::Engine;
use crate::error::Error;
use crate::name::LockName;

impl Engine {
    /// Sees to it that whoever gets `lease`'s name from the store after this holder has a token above
    /// `fence`, which is a token of `source`. `is_fresh` says that both were granted in one round trip.
    pub(crate) async fn keep_tokens_above(
        self: &Arc<Self>,
        lease: &Arc<Lease>,
        (source, fence): (&LockName, i64),
        is_fresh: bool,
    ) -> Result<(), Error> {
        // If the key has been deleted since the grant, its next holder may already have a lower token.
        // So the lease is verified after the counter has passed `fence`.
        if !self.store.backend().shares_counter(&lease.name, source) {
            let raising = self
                .store
                .raise_counter(lease.name.clone(), Streak::grant_of(fence));
            try_join(async { Ok(raising.await?) }, self.verify(lease)).await?;
        } else if !is_fresh {
            self.verify(lease).await?;
        }
        Ok(())
    }
}
