//! The senders that need only their secrets.

use super::adyen;
use super::format::{Encoding, Timestamp};
use super::id::DeliveryId;
use super::secret::{self, SecretError, as_bytes};
use super::sender::{DAY, Scheme, Sender};
use super::twilio::Twilio;

impl Sender {
    /// GitHub. It signs neither the id nor a time, and sends bodies of up to 25 MB.
    ///
    /// # Errors
    ///
    /// If there is no secret, or one is blank.
    pub fn github(secrets: impl IntoIterator<Item: AsRef<str>>) -> Result<Self, SecretError> {
        let id = DeliveryId::header("x-github-delivery");
        let sender = Self::new("x-hub-signature-256", Encoding::Hex, id, as_bytes(secrets))?;
        Ok(Self {
            body_limit: Some(25 << 20),
            ..sender.prefix("sha256=")
        })
    }

    /// Stripe. Give each secret whole, with its `whsec_`.
    ///
    /// # Errors
    ///
    /// If there is no secret, or one is blank.
    pub fn stripe(secrets: impl IntoIterator<Item: AsRef<str>>) -> Result<Self, SecretError> {
        let sender = Self::new(
            "stripe-signature",
            Encoding::Hex,
            DeliveryId::json("/id"),
            as_bytes(secrets),
        )?;
        Ok(sender
            .prefix("v1=")
            .timestamp(Timestamp::Field("t="), "{timestamp}.{body}"))
    }

    /// Shopify. It signs neither the id nor a time.
    ///
    /// # Errors
    ///
    /// If there is no secret, or one is blank.
    pub fn shopify(secrets: impl IntoIterator<Item: AsRef<str>>) -> Result<Self, SecretError> {
        let id = DeliveryId::header("x-shopify-webhook-id");
        let sender = Self::new(
            "x-shopify-hmac-sha256",
            Encoding::Base64,
            id,
            as_bytes(secrets),
        )?;
        Ok(Self {
            alias: Some(("x-shopify-", "shopify-")),
            ..sender
        })
    }

    /// Slack's Events API. `url_verification` and `app_rate_limited` have no id, so once verified
    /// they reach the handler every time.
    ///
    /// # Errors
    ///
    /// If there is no secret, or one is blank.
    pub fn slack(secrets: impl IntoIterator<Item: AsRef<str>>) -> Result<Self, SecretError> {
        let sender = Self::new(
            "x-slack-signature",
            Encoding::Hex,
            DeliveryId::json("/event_id"),
            as_bytes(secrets),
        )?
        .prefix("v0=")
        .timestamp(
            Timestamp::Header("x-slack-request-timestamp"),
            "v0:{timestamp}:{body}",
        );
        Ok(sender
            .handshake("/type", "url_verification")
            .handshake("/type", "app_rate_limited"))
    }

    /// Standard Webhooks, and Svix. A secret is base64, and may have `whsec_` or `v1,whsec_` in
    /// front.
    ///
    /// # Errors
    ///
    /// If there is no secret, or one is blank or not base64.
    pub fn standard(secrets: impl IntoIterator<Item: AsRef<str>>) -> Result<Self, SecretError> {
        let sender = Self::new(
            "webhook-signature",
            Encoding::Base64,
            DeliveryId::header("webhook-id"),
            secret::from_base64(secrets)?,
        )?
        .prefix("v1,")
        .timestamp(
            Timestamp::Header("webhook-timestamp"),
            "{header.webhook-id}.{timestamp}.{body}",
        );
        Ok(Self {
            alias: Some(("webhook-", "svix-")),
            ..sender
        })
    }

    /// Paddle Billing. Give each secret whole, with its `pdl_ntfset_`.
    ///
    /// # Errors
    ///
    /// If there is no secret, or one is blank.
    pub fn paddle(secrets: impl IntoIterator<Item: AsRef<str>>) -> Result<Self, SecretError> {
        let id = DeliveryId::json("/event_id");
        let sender = Self::new("paddle-signature", Encoding::Hex, id, as_bytes(secrets))?;
        Ok(sender
            .prefix("h1=")
            .timestamp(Timestamp::Field("ts="), "{timestamp}:{body}"))
    }

    /// Square. `url` is the subscription's notification URL, exactly as Square has it.
    ///
    /// The request's path must fit that URL's, as for [`url`](Self::url). A signature over that URL
    /// is accepted whatever query the request has, so the handler must not trust the query.
    ///
    /// # Errors
    ///
    /// If `url` is not a whole URL, there is no secret, or one is blank.
    pub fn square(
        url: &str,
        secrets: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Self, SecretError> {
        let mut sender = Self::new(
            "x-square-hmacsha256-signature",
            Encoding::Base64,
            DeliveryId::json("/event_id"),
            as_bytes(secrets),
        )?;
        sender.signature("square").accepts_url_as_given = true;
        Ok(sender.url(url)?.signs("{url}{body}"))
    }

    /// Twilio, with auth tokens or shared keys, for forms, JSON bodies and `GET` requests.
    ///
    /// `url` is the public URL that Twilio calls. The request's query takes the place of the URL's
    /// own, and a URL with no path takes the request's path too, so it can serve several routes.
    /// Otherwise the request's path must fit the URL's, as for [`url`](Self::url).
    ///
    /// The id is a hash of the signed text, so each status of a message is its own delivery.
    /// Except for messages, it also covers the unsigned `I-Twilio-Idempotency-Token`, since two
    /// requests in one call can be otherwise the same.
    ///
    /// # Errors
    ///
    /// If `url` is not a whole URL, there is no secret, or one is blank.
    pub fn twilio(
        url: &str,
        secrets: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Self, SecretError> {
        let twilio = Twilio::new(url, &as_bytes(secrets))?;
        let id = twilio.id();
        Ok(Self::with_scheme(Scheme::Twilio(twilio), id))
    }

    /// Adyen's payment webhooks, in JSON. A key is hexadecimal, as Adyen shows it.
    ///
    /// Adyen signs eight fields of each item, and the id is a hash of those. The other fields, such
    /// as `reason` and `additionalData`, are not signed. Records are kept for 35 days, since Adyen
    /// retries for 30.
    ///
    /// # Errors
    ///
    /// If there is no key, or one is blank or not hexadecimal.
    pub fn adyen(keys: impl IntoIterator<Item: AsRef<str>>) -> Result<Self, SecretError> {
        let scheme = Scheme::Adyen(secret::keys(secret::from_hex(keys)?)?);
        Ok(Self::with_scheme(scheme, DeliveryId::from_fn(adyen::id)).keep_for(35 * DAY))
    }
}

/// Nothing that was made without the secret is accepted by any preset, and nothing makes one panic.
/// The input is tried as the signature, the query, the body, and the inside of an item of Adyen's.
#[cfg(any(test, fuzzing))]
pub(crate) fn check(input: &[u8]) {
    let (secret, url) = (["whsec_c2VjcmV0"], "https://app.example");
    let senders = [
        Sender::github(secret),
        Sender::stripe(secret),
        Sender::shopify(secret),
        Sender::slack(secret),
        Sender::standard(secret),
        Sender::paddle(secret),
        Sender::square(url, secret),
        Sender::twilio(url, secret),
        Sender::adyen(["5ec2e7"]),
    ];
    let text = String::from_utf8_lossy(input);
    let item = format!(r#"{{"notificationItems":[{{"NotificationRequestItem":{{{text}}}}}]}}"#);
    // One that is well-formed lets any input reach the parsers of the query and the body.
    let well_formed = "A".repeat(43);
    for sender in senders.map(Result::unwrap) {
        for signature in [input, well_formed.as_bytes()] {
            let (mut parts, ()) = http::Request::new(()).into_parts();
            parts.uri = format!("/?{text}").parse().unwrap_or_default();
            for name in [
                "x-slack-request-timestamp",
                "webhook-timestamp",
                "webhook-id",
            ] {
                parts.headers.insert(name, 1.into());
            }
            if let (Some(name), Ok(value)) = (sender.required_header(), signature.try_into()) {
                parts
                    .headers
                    .insert(super::format::header_name(name), value);
            }
            for body in [input, item.as_bytes()] {
                assert!(sender.verify(&parts, body, std::time::UNIX_EPOCH).is_err());
                if let Ok(id) = sender.delivery_id(&parts, body) {
                    assert_ne!(id.as_deref(), Some(""));
                }
            }
        }
    }
}
