//! The senders that `docs/webhooks.md` describes. A test keeps each function the same in both.

use std::collections::HashMap;
use std::time::Duration;

use axum::BoxError;
use axum::extract::Query;
use axum::http::StatusCode;
use axum::routing::{MethodRouter, get};
use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use p256::ecdsa::signature::Verifier;
use p256::pkcs8::DecodePublicKey;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::webhook::{DeliveryId, Encoding, SecretError, Sender, Timestamp, clean_secret};

pub(super) fn adyen_platforms(hex_key: &str) -> Result<Sender, BoxError> {
    let id = DeliveryId::body_hash();
    let key = hex::decode(clean_secret(hex_key)?)?;
    let sender = Sender::new("hmacsignature", Encoding::Base64, id, [key])?;
    Ok(sender.keep_for(Duration::from_secs(35 * 24 * 60 * 60)))
}

pub(super) fn discord(public_key: &str) -> Result<Sender, BoxError> {
    let key = ed25519_dalek::VerifyingKey::try_from(&hex::decode(clean_secret(public_key)?)?[..])?;
    let sender = Sender::from_fn(DeliveryId::json("/id"), move |delivery| {
        let signature = hex::decode(delivery.header("x-signature-ed25519")?)?;
        let time = delivery.header("x-signature-timestamp")?;
        let signed = [time.as_bytes(), delivery.body()].concat();
        Ok(key.verify_strict(&signed, &signature[..].try_into()?)?)
    });
    Ok(sender.handshake("/type", 1))
}

pub(super) fn gitlab(token: &str) -> Result<Sender, SecretError> {
    let id = DeliveryId::header("idempotency-key");
    Sender::token("x-gitlab-token", id, [token])
}

pub(super) fn hubspot(url: &str, client_secret: &str) -> Result<Sender, SecretError> {
    let id = DeliveryId::from_fn(|_, body| {
        let mut events: Vec<Map<String, Value>> = serde_json::from_slice(body).ok()?;
        for event in &mut events {
            event.remove("attemptNumber");
        }
        Some(hex::encode(Sha256::digest(json!(events).to_string())))
    });
    let header = "x-hubspot-signature-v3";
    let sender = Sender::new(header, Encoding::Base64, id, [client_secret])?.url(url)?;
    let time = Timestamp::Header("x-hubspot-request-timestamp");
    Ok(sender.timestamp(time, "{method}{url}{body}{timestamp}"))
}

pub(super) fn lemon_squeezy(secret: &str) -> Result<Sender, SecretError> {
    let id = DeliveryId::body_hash();
    Sender::new("x-signature", Encoding::Hex, id, [secret])
}

pub(super) fn linear(secret: &str) -> Result<Sender, SecretError> {
    let id = DeliveryId::from_fn(|_, body| {
        let mut event: Map<String, Value> = serde_json::from_slice(body).ok()?;
        event.remove("webhookTimestamp");
        Some(hex::encode(Sha256::digest(json!(event).to_string())))
    });
    let sender = Sender::new("linear-signature", Encoding::Hex, id, [secret])?;
    Ok(sender.timestamp(Timestamp::Json("/webhookTimestamp"), "{body}"))
}

pub(super) fn mailgun(signing_key: &str) -> Result<Sender, BoxError> {
    let key = Hmac::<Sha256>::new_from_slice(clean_secret(signing_key)?.as_bytes())?;
    let sender = Sender::from_fn(DeliveryId::json("/event-data/id"), move |delivery| {
        let time = delivery.json("/signature/timestamp")?;
        delivery.check_time(&time, Duration::from_mins(15))?;
        let signed = time + &delivery.json("/signature/token")?;
        let signature = hex::decode(delivery.json("/signature/signature")?)?;
        Ok(key.clone().chain_update(signed).verify_slice(&signature)?)
    });
    Ok(sender.keep_for(Duration::from_hours(24)))
}

pub(super) fn meta(app_secret: &str) -> Result<Sender, SecretError> {
    let id = DeliveryId::body_hash();
    let sender = Sender::new("x-hub-signature-256", Encoding::Hex, id, [app_secret])?;
    let keep = Duration::from_secs(8 * 24 * 60 * 60);
    Ok(sender.prefix("sha256=").keep_for(keep))
}

pub(super) fn meta_challenge(token: &str) -> Result<MethodRouter, SecretError> {
    let token = clean_secret(token)?.to_owned();
    let answer = async move |mut query: Query<HashMap<String, String>>| {
        let sent = query.remove("hub.verify_token").unwrap_or_default();
        let is_meta = bool::from(sent.as_bytes().ct_eq(token.as_bytes()));
        let challenge = query.remove("hub.challenge").filter(|_| is_meta);
        challenge.ok_or(StatusCode::FORBIDDEN)
    };
    Ok(get(answer))
}

pub(super) fn razorpay(secret: &str) -> Result<Sender, SecretError> {
    let id = DeliveryId::header("x-razorpay-event-id");
    Sender::new("x-razorpay-signature", Encoding::Hex, id, [secret])
}

pub(super) fn sendgrid(public_key: &str) -> Result<Sender, BoxError> {
    let der = BASE64_STANDARD.decode(clean_secret(public_key)?)?;
    let key = p256::ecdsa::VerifyingKey::from_public_key_der(&der)?;
    Ok(Sender::from_fn(DeliveryId::body_hash(), move |delivery| {
        let signature = delivery.header("x-twilio-email-event-webhook-signature")?;
        let signature = p256::ecdsa::Signature::from_der(&BASE64_STANDARD.decode(signature)?)?;
        let time = delivery.header("x-twilio-email-event-webhook-timestamp")?;
        Ok(key.verify(&[time.as_bytes(), delivery.body()].concat(), &signature)?)
    }))
}

pub(super) fn zoom(secret: &str) -> Result<Sender, SecretError> {
    let id = DeliveryId::body_hash();
    let sender = Sender::new("x-zm-signature", Encoding::Hex, id, [secret])?.prefix("v0=");
    let time = Timestamp::Header("x-zm-request-timestamp");
    let sender = sender.timestamp(time, "v0:{timestamp}:{body}");
    Ok(sender.handshake("/event", "endpoint.url_validation"))
}

pub(super) fn zoom_answer(secret: &str, event: &Value) -> Option<Value> {
    let token = event["payload"]["plainToken"].as_str()?;
    let mac = Hmac::<Sha256>::new_from_slice(clean_secret(secret).ok()?.as_bytes()).ok()?;
    let hash = hex::encode(mac.chain_update(token).finalize().into_bytes());
    Some(json!({ "plainToken": token, "encryptedToken": hash }))
}
