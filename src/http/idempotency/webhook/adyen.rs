//! Adyen's scheme for payments: each item of a JSON body holds an HMAC of eight of its fields.

use std::borrow::Cow;
use std::collections::BTreeSet;

use axum::BoxError;
use hmac::Hmac;
use http::request::Parts;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use super::delivery::not_json;
use super::format::Encoding;
use super::signature::{MISMATCH, is_signed};
use crate::http::json::{self, Place};

struct Item {
    signed: String,
    signature: Vec<u8>,
}

/// Every item must be signed, or a forged one could travel behind a real one.
pub(super) fn verify(keys: &[Hmac<Sha256>], body: &[u8]) -> Result<(), BoxError> {
    for_each_item(body, |item| {
        if is_signed(keys, &[item.signed], &[item.signature]) {
            Ok(())
        } else {
            Err(MISMATCH.into())
        }
    })
}

/// A hash of all that is signed, since one `pspReference` has several events and outcomes. The
/// items count as a set, so reordering or repeating them makes no new id.
pub(super) fn id(_: &Parts, body: &[u8]) -> Option<String> {
    let mut items = BTreeSet::new();
    let add = |item: Item| {
        items.insert(Sha256::digest(item.signed));
        Ok(())
    };
    for_each_item(body, add).ok()?;
    let hash = items.iter().fold(Sha256::new(), Sha256::chain_update);
    Some(hex::encode(hash.finalize()))
}

/// Stops visiting at the first error. A body with no items is an error too.
fn for_each_item(
    body: &[u8],
    mut visit: impl FnMut(Item) -> Result<(), BoxError>,
) -> Result<(), BoxError> {
    let body = json::parse(body).map_err(not_json)?;
    let mut outcome = None;
    if let [Some(items)] = members(Some(body), ["notificationItems"])? {
        json::for_each_child(items.get(), |_, entry| {
            if !matches!(outcome, Some(Err(_))) {
                outcome = Some(read_item(entry).and_then(&mut visit));
            }
        })?;
    }
    outcome.ok_or("the body has no `notificationItems`")?
}

fn read_item(entry: &RawValue) -> Result<Item, BoxError> {
    let [item] = members(Some(entry), ["NotificationRequestItem"])?;
    let names = [
        "pspReference",
        "originalReference",
        "merchantAccountCode",
        "merchantReference",
        "amount",
        "eventCode",
        "success",
        "additionalData",
    ];
    let [psp, original, account, order, amount, event, success, more] = members(item, names)?;
    let [value, currency] = members(amount, ["value", "currency"])?;
    let [signature] = members(more, ["hmacSignature"])?;
    let signature = signature
        .and_then(json::text)
        .and_then(|text| Encoding::Base64.decode(&text))
        .ok_or("an item has no well-formed `additionalData.hmacSignature`")?;
    let fields = [
        psp, original, account, order, value, currency, event, success,
    ];
    let fields: Option<Vec<_>> = fields.into_iter().map(field_text).collect();
    let fields = fields.ok_or("a signed field of an item is not a string or an integer")?;
    // Adyen does not escape a colon or a backslash in a field.
    let signed = fields.join(":");
    Ok(Item { signed, signature })
}

/// A field that is absent is signed as empty.
fn field_text(field: Option<&RawValue>) -> Option<Cow<'_, str>> {
    match field.map_or("null", RawValue::get) {
        "null" => Some("".into()),
        word @ ("true" | "false") => Some(word.into()),
        _ => json::scalar(field?),
    }
}

/// These members of an object, in one pass. A repeated one is an error, since the handler might
/// read the value that was not verified.
fn members<'a, const N: usize>(
    object: Option<&'a RawValue>,
    names: [&str; N],
) -> Result<[Option<&'a RawValue>; N], BoxError> {
    let (mut found, mut repeated) = ([None; N], None);
    let Some(object) = object else {
        return Ok(found);
    };
    // serde reads a struct from an array as well, by position, so a handler would find fields there.
    if object.get().starts_with('[') {
        return Err("the body has an array where Adyen sends an object".into());
    }
    json::for_each_child(object.get(), |place, value| {
        let Place::Key(key) = place else { return };
        let key = json::text(key);
        for (name, slot) in names.iter().zip(&mut found) {
            if key.as_deref() == Some(name) && slot.replace(value).is_some() {
                repeated = Some(name);
            }
        }
    })?;
    match repeated {
        Some(name) => Err(format!("the body has `{name}` more than once").into()),
        None => Ok(found),
    }
}
