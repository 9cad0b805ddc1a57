//! The settings of one `Locks`, and the limits on them.

use std::time::Duration;

pub(crate) const MIN_LEASE: Duration = Duration::from_millis(10);
pub(crate) const LEASE_TOO_SHORT: &str = "a lease must be at least 10 ms";

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub(crate) lease: Duration,
    pub(crate) wait: Duration,
    pub(crate) longest_hold: Duration,
    pub(crate) max_name_len: usize,
    pub(crate) max_names: usize,
    pub(crate) max_waiters: usize,
    pub(crate) body_budget: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            lease: Duration::from_secs(30),
            wait: Duration::from_secs(10),
            longest_hold: Duration::from_mins(5),
            max_name_len: 512,
            max_names: 64,
            max_waiters: 10_000,
            body_budget: 256 << 20,
        }
    }
}

impl Settings {
    /// How long the store may take to answer. An answer that takes longer than a lease is useless.
    pub(crate) fn store_timeout(&self) -> Duration {
        self.lease
            .clamp(Duration::from_secs(1), Duration::from_secs(3))
    }
}

/// The lease of one lock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum LeaseChoice {
    /// That of the settings, which is renewed.
    #[default]
    Usual,
    Renewed(Duration),
    /// It is never renewed.
    Fixed(Duration),
}

impl LeaseChoice {
    pub(crate) fn ttl(self, settings: &Settings) -> Duration {
        match self {
            Self::Usual => settings.lease,
            Self::Renewed(ttl) | Self::Fixed(ttl) => ttl,
        }
    }

    pub(crate) fn is_fixed(self) -> bool {
        matches!(self, Self::Fixed(_))
    }
}

/// Caps a duration at ten years, so that adding it to an instant cannot overflow.
pub(crate) fn clamp_duration(duration: Duration) -> Duration {
    duration.min(Duration::from_secs(10 * 365 * 24 * 60 * 60))
}

#[track_caller]
pub(crate) fn checked_lease(lease: Duration) -> Duration {
    assert!(lease >= MIN_LEASE, "{LEASE_TOO_SHORT}");
    clamp_duration(lease)
}
