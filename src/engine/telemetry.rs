//! Events and metrics. Without the `metrics` feature, the types here are empty.

use crate::error::{Cause, Error};
use crate::name::LockName;

/// Says where a lock is taken: a template, a type or an endpoint, and never an id.
#[derive(Clone, Debug)]
pub(crate) struct Label(#[cfg(feature = "metrics")] metrics::SharedString);

impl Label {
    pub(crate) const JOB: Self = Self::fixed("(call)");

    #[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
    pub(crate) const fn fixed(text: &'static str) -> Self {
        Self(
            #[cfg(feature = "metrics")]
            metrics::SharedString::const_str(text),
        )
    }

    #[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
    pub(crate) fn new(text: &str) -> Self {
        Self(
            #[cfg(feature = "metrics")]
            std::sync::Arc::<str>::from(text).into(),
        )
    }
}

/// Measures one wait for locks.
pub(crate) struct WaitMeter(meter::Meter);

impl WaitMeter {
    pub(crate) fn start(label: &Label) -> Self {
        Self(meter::Meter::start(label, "axum_lock_waiting"))
    }

    pub(crate) fn granted(self, names: &[LockName], fence: i64) -> HoldMeter {
        tracing::debug!(?names, fence, "took a lock");
        let hold = HoldMeter(self.0.then("axum_lock_held"));
        self.finish("granted");
        hold
    }

    pub(crate) fn replayed(self) {
        self.finish("replayed");
    }

    pub(crate) fn refused(self, names: &[LockName], error: &Error) {
        match error {
            Error::Unavailable(cause) => {
                tracing::warn!(?names, %cause, "no lock: the store is unavailable")
            }
            Error::NotALock | Error::SelfBlocked { .. } => {
                tracing::error!(?names, %error, "no lock")
            }
            _ => tracing::debug!(?names, %error, "no lock"),
        }
        self.finish(match error {
            Error::Unavailable(_) => "unavailable",
            Error::Busy | Error::NoPermit => "busy",
            _ => "refused",
        });
    }

    fn finish(self, outcome: &'static str) {
        self.0.finish("axum_lock_wait_seconds", || Some(outcome));
    }
}

/// Measures one guard's hold.
#[derive(Default)]
pub(crate) struct HoldMeter(meter::Meter);

impl HoldMeter {
    pub(crate) fn finish(&mut self, is_lost: impl FnOnce() -> bool) {
        std::mem::take(&mut self.0)
            .finish("axum_lock_hold_seconds", || is_lost().then_some("lost"));
    }
}

pub(super) fn renewal_failed(name: &LockName, cause: &Cause) {
    tracing::debug!(?name, %cause, "a renewal failed, and will be tried again");
    #[cfg(feature = "metrics")]
    metrics::counter!("axum_lock_renewal_failures_total").increment(1);
}

#[cfg(feature = "metrics")]
mod meter {
    use metrics::{Gauge, counter, gauge, histogram};
    use tokio::time::Instant;

    use super::Label;

    /// Holds a gauge up while it exists, and times itself.
    #[derive(Default)]
    pub(super) struct Meter(Option<Box<(Label, Gauge, Instant)>>);

    impl Meter {
        pub(super) fn start(label: &Label, name: &'static str) -> Self {
            let gauge = gauge!(name, "lock" => label.0.clone());
            gauge.increment(1);
            Self(Some(Box::new((label.clone(), gauge, Instant::now()))))
        }

        pub(super) fn then(&self, name: &'static str) -> Self {
            self.0
                .as_ref()
                .map_or_else(Self::default, |running| Self::start(&running.0, name))
        }

        pub(super) fn finish(
            self,
            name: &'static str,
            outcome: impl FnOnce() -> Option<&'static str>,
        ) {
            let Some((Label(label), _, start)) = self.0.as_deref() else {
                return;
            };
            histogram!(name, "lock" => label.clone()).record(start.elapsed());
            if let Some(outcome) = outcome() {
                counter!("axum_lock_outcomes_total", "lock" => label.clone(), "outcome" => outcome)
                    .increment(1);
            }
        }
    }

    impl Drop for Meter {
        fn drop(&mut self) {
            if let Some((_, gauge, _)) = self.0.as_deref() {
                gauge.decrement(1);
            }
        }
    }
}

#[cfg(not(feature = "metrics"))]
mod meter {
    #[derive(Default)]
    pub(super) struct Meter(());

    impl Meter {
        pub(super) fn start(_: &super::Label, _: &'static str) -> Self {
            Self(())
        }

        pub(super) fn then(&self, _: &'static str) -> Self {
            Self(())
        }

        pub(super) fn finish(self, _: &'static str, _: impl FnOnce() -> Option<&'static str>) {}
    }
}
