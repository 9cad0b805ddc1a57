//! Who holds a lock, and for how long. Nothing here knows HTTP.
//!
//! An [`Owner`] is a request or a job. It has at most one lease on a name, and counts the [`Guard`]s
//! on it. A [`Scope`] is a stretch of code that runs inside some of an owner's locks: everything
//! under a layer, or the closure of `run`. Scopes nest, and the innermost is a task-local.
//!
//! Code that asks for a name without naming an owner is let in by one rule. If a scope around it
//! holds the name, it re-enters, and its siblings wait until it is done. Otherwise it is another
//! holder, even if a guard of the same request has the name.

mod budget;
mod caller;
mod chain;
mod guard;
mod holds;
mod once;
mod owner;
mod pass;
mod supervise;
mod take;

pub(crate) use self::caller::take_for_caller;
pub(crate) use self::chain::{Guards, LayerTerms, Scope};
pub use self::guard::Guard;
pub(crate) use self::once::{Claim, Claimed, Progress, forget, look_up};
pub use self::owner::Owner;
pub use self::pass::Pass;
pub(crate) use self::supervise::{inside, run, supervise};
pub(crate) use self::take::{Asker, take};
