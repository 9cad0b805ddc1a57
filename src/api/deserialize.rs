//! Reading an address, a kind and the settings from an application's configuration.

use std::time::Duration;

use humantime_serde::Serde;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::builder::Builder;
use super::locks::Locks;
use crate::config::{LEASE_TOO_SHORT, MIN_LEASE};
use crate::kind::Kind;
use crate::store::redis::Address;

/// From a URL. If it is malformed, the error says why and does not show its password.
impl<'de> Deserialize<'de> for Address {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let address = Self::from(String::deserialize(deserializer)?);
        address.check().map_err(D::Error::custom)?;
        Ok(address)
    }
}

/// From `plain`, `fair`, `read` or `write`, in any case.
impl<'de> Deserialize<'de> for Kind {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        [Self::Plain, Self::Fair, Self::Read, Self::Write]
            .into_iter()
            .find(|kind| text.trim().eq_ignore_ascii_case(&kind.to_string()))
            .ok_or_else(|| D::Error::unknown_variant(&text, &["plain", "fair", "read", "write"]))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
    lease: Option<Serde<Duration>>,
    wait: Option<Serde<Duration>>,
    longest_hold: Option<Serde<Duration>>,
    max_name_len: Option<usize>,
    max_names: Option<usize>,
    max_waiters: Option<usize>,
    body_budget: Option<usize>,
    prefix: Option<String>,
    allow_eviction: Option<bool>,
    without_replica_ack: Option<bool>,
}

/// From a map whose keys are named as the methods are. Every key is optional, an unknown one is an
/// error, and a duration is text such as `"30s"` or `"5 min"`.
impl<'de> Deserialize<'de> for Builder {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let fields = Fields::deserialize(deserializer)?;
        let mut builder = Locks::builder();
        if let Some(lease) = fields.lease {
            if *lease < MIN_LEASE {
                return Err(D::Error::custom(LEASE_TOO_SHORT));
            }
            builder = builder.lease(*lease);
        }
        if let Some(wait) = fields.wait {
            builder = builder.wait(*wait);
        }
        if let Some(longest_hold) = fields.longest_hold {
            builder = builder.longest_hold(*longest_hold);
        }
        if let Some(bytes) = fields.max_name_len {
            builder = builder.max_name_len(bytes);
        }
        if let Some(names) = fields.max_names {
            builder = builder.max_names(names);
        }
        if let Some(waiters) = fields.max_waiters {
            builder = builder.max_waiters(waiters);
        }
        if let Some(bytes) = fields.body_budget {
            builder = builder.body_budget(bytes);
        }
        if let Some(prefix) = fields.prefix {
            builder = builder.prefix(prefix);
        }
        if fields.allow_eviction == Some(true) {
            builder = builder.allow_eviction();
        }
        if fields.without_replica_ack == Some(true) {
            builder = builder.without_replica_ack();
        }
        Ok(builder)
    }
}
