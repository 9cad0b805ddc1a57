//! What the layer asks of a sender: whether a delivery is genuine, and which one it is.

use std::time::SystemTime;

use axum::BoxError;
use http::request::Parts;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::adyen;
use super::delivery::Delivery;
use super::sender::{Scheme, Sender};
use crate::http::Rejection;

impl Sender {
    /// Refuses what it can before the body is read.
    pub(in crate::http::idempotency) fn check_headers(
        &self,
        parts: &Parts,
    ) -> Result<(), Rejection> {
        let delivery = self.delivery(parts, &[], SystemTime::UNIX_EPOCH);
        let checked = match (&self.scheme, self.required_header()) {
            (Scheme::Token { header, hashes }, _) => {
                check_token(&delivery, header.as_str(), hashes)
            }
            (_, Some(header)) => delivery.header(header).map(drop),
            (_, None) => Ok(()),
        };
        checked.map_err(bad_signature)
    }

    pub(in crate::http::idempotency) fn verify(
        &self,
        parts: &Parts,
        body: &[u8],
        now: SystemTime,
    ) -> Result<(), Rejection> {
        let delivery = self.delivery(parts, body, now);
        let verified = match &self.scheme {
            Scheme::Signature(signature) => signature.verify(&delivery),
            Scheme::Token { header, hashes } => check_token(&delivery, header.as_str(), hashes),
            Scheme::Twilio(twilio) => twilio.verify(&delivery),
            Scheme::Adyen(keys) => adyen::verify(keys, body),
            Scheme::Closure(verify) => verify(&delivery),
        };
        verified.map_err(bad_signature)
    }

    /// The id of a verified delivery, or `None` for a handshake.
    pub(in crate::http::idempotency) fn delivery_id(
        &self,
        parts: &Parts,
        body: &[u8],
    ) -> Result<Option<String>, Rejection> {
        let delivery = self.delivery(parts, body, SystemTime::UNIX_EPOCH);
        let is_handshake = self.handshakes.iter().any(|(pointer, value)| {
            delivery
                .last_json(pointer)
                .is_ok_and(|found| found == *value)
        });
        if is_handshake {
            return Ok(None);
        }
        match self.id.find(&delivery) {
            Ok(id) => Ok(Some(id)),
            Err(problem) => Err(Rejection::BadKey(problem.to_string())),
        }
    }

    fn delivery<'a>(&self, parts: &'a Parts, body: &'a [u8], now: SystemTime) -> Delivery<'a> {
        Delivery {
            parts,
            body,
            now,
            alias: self.alias,
        }
    }
}

fn check_token(delivery: &Delivery<'_>, header: &str, hashes: &[[u8; 32]]) -> Result<(), BoxError> {
    let sent = Sha256::digest(delivery.header(header)?);
    if hashes.iter().any(|hash| hash.ct_eq(&sent).into()) {
        Ok(())
    } else {
        Err(format!("the token in `{header}` does not match").into())
    }
}

fn bad_signature(problem: BoxError) -> Rejection {
    Rejection::BadSignature(problem.to_string())
}
