//! What all the users of one `Locks` share. The other files of the engine add their methods to it.

use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};

use tokio::sync::Notify;
use uuid::Uuid;

use super::alarm::WaitAlarm;
use super::lease::Lease;
use super::policy::Purpose;
use super::queue::{Census, Queues};
use super::schedule::Schedule;
use super::taker::current_task;
use crate::config::Settings;
use crate::error::Error;
use crate::kind::Kind;
use crate::name::{LockName, RESERVED};
use crate::platform;
use crate::store::{Capabilities, Holder, LeaseSpec, ReconnectEpoch, Store};

const PLAIN_ONLY: &str = "a quorum serves plain locks, jobs and idempotency only: for fair, read and write locks, \
    permits or passes, use one server, Sentinel or Cluster";

pub(crate) struct Engine {
    pub(crate) store: Store,
    pub(crate) settings: Settings,
    pub(crate) client: Uuid,
    /// The requests that wait for their locks, and the spawned tasks. A shutdown waits for both.
    pub(crate) unfinished: AtomicU32,
    /// Counts the records that this process has asked to delete.
    pub(crate) forgettings: AtomicU32,
    pub(crate) wait_alarm: Arc<WaitAlarm>,
    pub(super) capabilities: Capabilities,
    pub(super) epoch: Arc<ReconnectEpoch>,
    pub(super) queues: Arc<Queues<Lease>>,
    pub(super) schedule: Arc<Schedule>,
    pub(super) has_watchdog: Arc<AtomicBool>,
    pub(super) is_closing: AtomicBool,
    pub(super) began_closing: Notify,
    serial: AtomicU64,
}

impl Engine {
    pub(crate) fn new(store: Store, epoch: Arc<ReconnectEpoch>, settings: Settings) -> Arc<Self> {
        Arc::new(Self {
            capabilities: store.backend().capabilities(),
            store,
            settings,
            client: platform::random_id(),
            unfinished: AtomicU32::new(0),
            forgettings: AtomicU32::new(0),
            wait_alarm: Arc::default(),
            epoch,
            queues: Queues::new(),
            schedule: Arc::new(Schedule::new()),
            has_watchdog: Arc::default(),
            is_closing: AtomicBool::new(false),
            began_closing: Notify::new(),
            // A pass is the holder whose serial is 0.
            serial: AtomicU64::new(1),
        })
    }

    pub(super) fn new_holder(&self) -> Holder {
        Holder {
            client: self.client,
            serial: self.serial.fetch_add(1, Ordering::Relaxed),
        }
    }

    /// How the store knows a lease.
    pub(crate) fn spec(&self, lease: &Lease, kind: Kind) -> LeaseSpec {
        let holder = Holder {
            client: self.client,
            serial: lease.serial,
        };
        LeaseSpec {
            name: lease.name.clone(),
            holder,
            kind,
            ttl: lease.ttl,
        }
    }

    pub(crate) fn census(&self) -> Census {
        // A seat is a part of its guest's hold.
        self.queues.census(|lease| lease.purpose != Purpose::Seat)
    }

    /// The token and the call site of a hold on `name` that the current task took.
    pub(crate) fn held_by_this_task(
        &self,
        name: &LockName,
    ) -> Option<(i64, &'static Location<'static>)> {
        let task = current_task();
        self.queues.read(name, |queue| {
            queue.leases().find_map(|lease| lease.taken_by(task))
        })?
    }

    pub(crate) fn check_name(&self, name: &str) -> Result<(), Error> {
        let limit = self.settings.max_name_len;
        if name.is_empty() {
            Err(Error::EmptyName)
        } else if name.len() > limit {
            Err(Error::NameTooLong(limit))
        } else if name.starts_with(RESERVED) {
            Err(Error::ReservedName)
        } else {
            Ok(())
        }
    }

    /// Why only plain locks are served, if that is so.
    pub(crate) fn plain_only(&self) -> Option<&'static str> {
        match self.capabilities {
            Capabilities::Full => None,
            Capabilities::Quorum { .. } => Some(PLAIN_ONLY),
        }
    }

    pub(crate) fn check_kind(&self, kind: Kind) -> Result<(), Error> {
        match self.plain_only() {
            Some(reason) if kind != Kind::Plain => Err(Error::Unsupported(reason)),
            _ => Ok(()),
        }
    }

    /// Whether a lock can be granted now.
    pub(crate) fn readiness(&self) -> Result<(), Error> {
        self.check_open()?;
        self.store.backend().health().map_err(Error::Unavailable)
    }

    pub(crate) fn check_open(&self) -> Result<(), Error> {
        if self.is_closing.load(Ordering::Relaxed) {
            Err(Error::ShuttingDown)
        } else {
            Ok(())
        }
    }
}

impl Drop for Engine {
    /// Lets its tasks see that their engine is gone.
    fn drop(&mut self) {
        self.schedule.changed.notify_one();
        self.wait_alarm.ring();
    }
}
