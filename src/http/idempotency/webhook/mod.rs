//! Webhook senders: how each signs a delivery, and where it puts the delivery's id.
//!
//! This module needs the feature `webhooks`, which is on by default. Start with the
//! [guide to webhooks](crate::guide::webhooks).

mod adyen;
mod delivery;
mod format;
mod id;
mod presets;
mod secret;
mod sender;
mod signature;
#[cfg(test)]
mod tests;
mod twilio;
mod url;
mod verify;

pub use self::delivery::Delivery;
pub use self::format::{Encoding, Timestamp};
pub use self::id::DeliveryId;
#[cfg(any(test, fuzzing))]
pub(crate) use self::presets::check;
pub use self::secret::{SecretError, clean_secret};
pub use self::sender::{Sender, SenderWithUrl};
