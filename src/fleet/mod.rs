//! What all the processes that share a store are doing.
//!
//! Nothing about a holder or a waiter is written to the store, so a lock costs no more for this. A
//! process that wants to know publishes a question, and each process answers from its own queues.
//! A holder that the store lists and no process reports is shown as one that did not answer.

mod cycles;
mod hot;
mod jobs;
mod mailbox;
mod observer;
mod overview;
mod process;
mod report;
mod slow;
mod view;

pub(crate) use self::jobs::JobEntry;
pub(crate) use self::process::Fleet;
pub use self::view::{Activity, Party};
