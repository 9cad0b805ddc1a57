//! Settings from a configuration file.

use axum_lock::{Address, Builder, Error, Kind};
use serde_json::{from_value, json};

use crate::support::secs;

#[tokio::test(start_paused = true)]
async fn settings_are_read_and_take_effect() {
    let builder: Builder = from_value(json!({ "lease": "2 min", "max_name_len": 3 })).unwrap();
    let locks = builder.in_memory();
    let _guard = locks.lock("abc").await.unwrap();
    assert_eq!(locks.inspect("abc").await.unwrap().unwrap().ttl, secs(120));
    assert!(matches!(
        locks.lock("abcd").await,
        Err(Error::NameTooLong(3))
    ));
    assert_eq!(from_value::<Kind>(json!(" Fair")).unwrap(), Kind::Fair);

    assert!(from_value::<Address>(json!("redis://127.0.0.1")).is_ok());
    let error = from_value::<Address>(json!("redis+quorum://a,b")).unwrap_err();
    assert!(error.to_string().contains("three hosts"));
}

#[test]
fn a_mistake_is_named() {
    for (settings, cause) in [
        (json!({ "lease": "1ms" }), "at least 10 ms"),
        (json!({ "wait": 5 }), "duration"),
        (json!({ "leese": "5s" }), "unknown field `leese`"),
    ] {
        let error = from_value::<Builder>(settings).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert!(
        from_value::<Kind>(json!("shared"))
            .unwrap_err()
            .to_string()
            .contains("`read`")
    );
}
