//! What is sent to Redis, and how its replies are read. Nothing here does any I/O.
//!
//! A [`call`] is one command on its way. The calls that are ready together become one [`batch`],
//! which is a pipeline of bare [`release`]s and [`fetch`]es, and of calls of the one [`script`].

pub(super) mod batch;
pub(super) mod call;
pub(super) mod errors;
pub(super) mod fetch;
pub(super) mod info;
pub(super) mod layout;
pub(super) mod probe;
pub(super) mod promotion;
pub(super) mod release;
pub(super) mod results;
mod script;
