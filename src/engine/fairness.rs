//! How processes share a name.
//!
//! A grant of a plain lock starts a [`Streak`], in which the process's waiters hand the lease to each
//! other at no round trip. Then the lock goes to the head of the store's line. A quorum has no line,
//! so there a process shows [`Courtesy`] instead.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::request::Deadline;
use super::subscription::Inbox;

/// A token's low bits count the holders that a lease is handed over to.
const STREAK_BITS: u32 = 10;
/// A streak ends after this many holders, or this long after the grant.
pub(super) const STREAK_HOLDERS: i64 = 1024;
const STREAK_TIME: Duration = Duration::from_millis(20);
const _: () = assert!(STREAK_HOLDERS <= 1 << STREAK_BITS);

/// One grant's run of holders.
pub(super) struct Streak {
    /// The current holder's token.
    pub(super) fence: i64,
    ends: Instant,
}

impl Streak {
    pub(super) fn of_grant(grant: u64) -> Self {
        Self::with_fence((grant << STREAK_BITS) as i64)
    }

    /// For the reader at `position` among those that share a grant.
    pub(super) fn of_member(grant: u64, position: i64) -> Self {
        Self::with_fence((grant << STREAK_BITS) as i64 + position)
    }

    pub(super) fn with_fence(fence: i64) -> Self {
        Self {
            fence,
            ends: Instant::now() + STREAK_TIME,
        }
    }

    /// The number of the grant that a token belongs to.
    pub(super) fn grant_of(fence: i64) -> u64 {
        (fence >> STREAK_BITS) as u64
    }

    /// Makes the current holder the last.
    pub(super) fn end(&mut self) {
        self.ends = Instant::now();
    }

    /// Moves on to the next holder's token, unless the streak is over.
    pub(super) fn advance(&mut self, now: Instant) -> bool {
        let holders = self.fence % (1 << STREAK_BITS) + 1;
        if holders >= STREAK_HOLDERS || now >= self.ends {
            return false;
        }
        self.fence += 1;
        true
    }
}

/// After its streak on a quorum, a process lets each of the others that wait have one too.
#[derive(Clone, Copy)]
pub(super) struct Courtesy {
    /// The count of releases at which they all have.
    until: u64,
    /// How long the lock is left free for them each time, in case they have gone.
    pause: Duration,
}

impl Courtesy {
    /// `heard` is the count of releases before this process's own, if it was listening.
    pub(super) fn new(heard: Option<u64>, rivals: u32, members: u64, round_trip: Duration) -> Self {
        // Every member signals every release.
        let until = heard.map_or(0, |heard| heard + members) + u64::from(rivals) * members;
        let jitter = Duration::from_micros(fastrand::u64(500..1500));
        Self {
            until,
            pause: round_trip / 2 + jitter,
        }
    }

    pub(super) async fn stand_back(self, inbox: &Inbox, deadline: &Deadline) {
        let all_served = async {
            while inbox.releases() < self.until {
                inbox.news().await;
            }
        };
        _ = timeout_at(deadline.cap(self.pause), all_served).await;
    }
}
