//! The periodic jobs and the leaders that this process takes part in.

use std::sync::{Arc, Weak};
use std::time::SystemTime;

use parking_lot::Mutex;

use super::report::Job;
use crate::name::LockName;

/// An error's text is cut to this many characters.
const MAX_ERROR_LEN: usize = 300;

#[derive(Default)]
pub(super) struct Jobs(Mutex<Vec<Weak<Mutex<Job>>>>);

/// The job is listed for as long as this exists.
pub(crate) struct JobEntry(Arc<Mutex<Job>>);

impl Jobs {
    pub(super) fn add(&self, name: &LockName, period_ms: Option<u64>) -> JobEntry {
        let job = Arc::new(Mutex::new(Job {
            name: name.to_string(),
            period_ms,
            last_tick: None,
            failure: None,
        }));
        let mut jobs = self.0.lock();
        jobs.retain(|job| job.strong_count() > 0);
        jobs.push(Arc::downgrade(&job));
        JobEntry(job)
    }

    pub(super) fn list(&self, most: usize) -> Vec<Job> {
        let jobs = self.0.lock();
        let running = jobs.iter().filter_map(Weak::upgrade).take(most);
        running.map(|job| job.lock().clone()).collect()
    }
}

impl JobEntry {
    pub(crate) fn set_last_tick(&self, tick: u64) {
        self.0.lock().last_tick = Some(tick);
    }

    pub(crate) fn note_failure(&self, error: &str) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.0.lock().failure = Some((now.as_millis() as u64, format!("{error:.MAX_ERROR_LEN$}")));
    }
}
