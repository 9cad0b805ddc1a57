//! What Redis's errors mean.
//!
//! Most are told by their text: Redis 6 hides the code of an error that is raised in a script, and
//! hosts word their refusals as they please.

use deadpool_redis::redis::{ErrorKind, RedisError, ServerError};

use crate::error::ConnectError;
use crate::store::redis::endpoint::Endpoint;

/// The errors of a server that is fit for locks, but cannot serve one just now.
const TRANSIENT: [&str; 13] = [
    "LOADING",
    "BusyLoading",
    "BUSY",
    "CLUSTERDOWN",
    "ClusterDown",
    "MASTERDOWN",
    "MasterDown",
    "MISCONF",
    "NOREPLICAS",
    "OOM",
    "READONLY",
    "ReadOnly",
    "max number of clients",
];

fn mentions(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| text.contains(word))
}

pub(crate) fn is_transient(text: &str) -> bool {
    mentions(text, &TRANSIENT)
}

pub(crate) fn is_bad_login(error: &RedisError) -> bool {
    error.kind() == ErrorKind::AuthenticationFailed
        || mentions(&error.to_string(), &["NOAUTH", "WRONGPASS"])
}

/// For an error that was raised while a connection was being opened.
pub(crate) fn is_refusal_of_hello(error: &RedisError) -> bool {
    if error.is_io_error() {
        return false;
    }
    let text = error.to_string().to_ascii_lowercase();
    error.kind() == ErrorKind::RESP3NotSupported
        || mentions(
            &text,
            &["noproto", "hello", "unknown command", "unsupported command"],
        )
}

/// Whether a script was refused because its keys are in several slots.
pub(crate) fn is_cross_slot(error: &ServerError) -> bool {
    error.code() == "CROSSSLOT"
        || error
            .details()
            .is_some_and(|text| text.contains("same slot"))
}

/// Whether a key's slot has moved or is moving.
pub(crate) fn is_redirect(error: &ServerError) -> bool {
    matches!(error.code(), "MOVED" | "ASK" | "TRYAGAIN")
}

/// Whether a server accepted the connection and then closed it.
pub(crate) fn was_hung_up_on(error: &ConnectError) -> bool {
    let text = error.to_string().to_ascii_lowercase();
    mentions(&text, &["broken pipe", "reset by peer", "end of file"])
}

/// It quotes nothing of the server's error, which may repeat `HELLO` with its password.
pub(crate) fn no_resp3(server: &Endpoint) -> ConnectError {
    ConnectError::lasting(format_args!(
        "{server} does not speak RESP3: use Redis 6.0 or later, with no proxy that refuses HELLO 3"
    ))
}

/// Says which server failed and why, and whether waiting can help.
pub(crate) fn explain(server: &Endpoint, error: &RedisError) -> ConnectError {
    let text = error.to_string();
    if is_bad_login(error) {
        let fix = if text.contains("NOAUTH") {
            "it needs a password, as in redis://:password@host"
        } else {
            "check the user and password"
        };
        ConnectError::lasting(format_args!("authentication failed at {server}: {fix}"))
    } else if error.code() == Some("NOPERM") {
        ConnectError::lasting(format_args!(
            "the ACL at {server} lacks a permission: {text}"
        ))
    } else if mentions(&text, &["certificate", "Certificate", "fatal alert"]) {
        ConnectError::lasting(format_args!(
            "TLS with {server} failed over a certificate: {text}"
        ))
    } else if error.is_io_error() {
        ConnectError::transient(format_args!("cannot reach Redis at {server}: {text}"))
    } else if is_transient(&text) {
        ConnectError::transient(format_args!("Redis at {server} is not ready: {text}"))
    } else {
        ConnectError::lasting(format_args!(
            "Redis at {server} refused the connection: {text}"
        ))
    }
}
