//! The queue for each name in this process.
//!
//! Whoever deals with the store about a name has a [`Permit`]. Plain locks and claims also take
//! turns: one has a permit, and the others wait behind it with a [`Ticket`], first in and first
//! out. So a process has one place in the store's line however many of those wait.

mod permit;
mod state;
mod table;
mod ticket;

pub(super) use self::permit::Permit;
pub(super) use self::state::Queue;
pub(super) use self::table::{Census, Queues};
pub(super) use self::ticket::{Joined, Served, Ticket, no_answer};
