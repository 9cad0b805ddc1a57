//! What must hold for any input to each parser. The tests here and the fuzz targets share these.

use crate::http::idempotency::{fingerprint, key, record};
use crate::http::{json, template};
use crate::store::redis;

/// Lock templates.
pub fn template(input: &[u8]) {
    template::check(&String::from_utf8_lossy(input));
}

/// Redis addresses. A secret goes where the first `$` is.
pub fn address(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let (before, after) = text.split_once('$').unwrap_or((&text, ""));
    redis::check_address(before, after);
}

/// `Idempotency-Key` headers.
pub fn key(input: &[u8]) {
    key::check(input);
}

/// Request bodies, as names and fingerprints read them. A newline parts two bodies to compare.
pub fn body(input: &[u8]) {
    json::check(input);
    fingerprint::check(input);
}

/// Webhook deliveries: signature headers, and the queries and bodies that are parsed unverified.
#[cfg(feature = "webhooks")]
pub fn signature(input: &[u8]) {
    crate::webhook::check(input);
}

/// Stored records: the input itself, and a good record with the input laid over it.
pub fn record(input: &[u8]) {
    record::check(input);
    let mut changed = record::SAMPLE.to_vec();
    for &[position, byte] in input.as_chunks().0 {
        changed[usize::from(position) % record::SAMPLE.len()] = byte;
    }
    record::check(&changed);
}

#[cfg(test)]
mod tests {
    /// Feeds `check` with seeded sequences of fragments.
    fn explore(check: fn(&[u8]), fragments: &str) {
        let fragments: Vec<_> = fragments.split('|').collect();
        let mut rng = fastrand::Rng::with_seed(7);
        for _ in 0..5000 {
            let input: String = (0..rng.usize(..9))
                .map(|_| fragments[rng.usize(..fragments.len())])
                .collect();
            check(input.as_bytes());
        }
    }

    #[test]
    fn templates_survive_a_round_trip() {
        explore(
            super::template,
            "{|}|{{|}}|{id}|id|header.|query.|json.|Header|.|*| |:|é|x-a",
        );
    }

    #[test]
    fn address_errors_show_no_secret() {
        explore(
            super::address,
            "redis://|redis+quorum://|redis+sentinel://|unix://|:$@|$|:|@|/|?|#|,|a|7|[::1]|?protocol=|?db=",
        );
    }

    #[test]
    fn bodies_match_by_their_values_alone() {
        let json =
            r#"{"a":|"b":|"\u0061":|[|]|}|,| |1|1.0|"1"|"a"|[]|{}|{"a":1}|[1]|null|1e400|"\ud83d""#;
        explore(super::body, &format!("{json}|\n"));
        explore(
            super::body,
            "[1]|[ 1 ]|[[1]]|[1,[]]|[[],1]|{}|[]|\"[]\"|1|\"1\"|\n",
        );
        explore(
            super::body,
            "--a|--a--|\r\n|a: b\r\n|\r\n\r\n|a|=|&|%|%61|+|\n",
        );
    }

    #[test]
    fn keys_are_the_same_quoted() {
        explore(
            super::key,
            &format!("\"|\\|\\\"|\\\\| |a|;|é|\t|{}", "k".repeat(127)),
        );
    }

    #[cfg(feature = "webhooks")]
    #[test]
    fn made_up_signatures_are_refused() {
        explore(
            super::signature,
            &format!(
                "t=1|t=|ts=1|h1=|v1=|v0=|v1,|sha256=|,|;| |=|é|{}|{}=",
                "0".repeat(64),
                "A".repeat(43)
            ),
        );
    }

    #[cfg(feature = "webhooks")]
    #[test]
    fn made_up_forms_and_items_are_refused() {
        explore(
            super::signature,
            r#"&|=|%|%ff|+|bodySHA256=|MessageSid|,|"success":true|"amount":{"value":1e400}|"amount":[]|"eventCode":"\ud83d"|"additionalData":{"hmacSignature":""}|"additionalData":{"hmacSignature":"AAAA"},"#,
        );
    }

    #[test]
    fn damaged_records_are_refused_or_read_whole() {
        explore(super::record, "\0|\x01|\x02|!|#|$|'|(|+|0|1|5|9|=|\x7f|é");
    }
}
