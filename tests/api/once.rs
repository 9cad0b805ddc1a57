//! Work that runs once for a key.

use std::convert::Infallible;

use axum_lock::{Error, Locks, OnceError};
use futures_util::future::join_all;
use tokio::time::sleep;

use crate::support::{Gate, secs, until_status};

fn call(locks: &Locks, gate: &Gate, answer: u8) -> impl Future<Output = u8> + use<> {
    let (once, gate) = (locks.once(("key", 7)).keep_for(secs(60)), gate.clone());
    let run = once.run(async move || {
        gate.pass().await;
        assert_ne!(answer, 0, "this run panics");
        Ok::<_, Infallible>(answer)
    });
    async { run.await.unwrap() }
}

#[tokio::test(start_paused = true)]
async fn a_cancellation_or_a_panic_fails_no_other_caller() {
    let (locks, gate) = (Locks::in_memory(), Gate::new());
    let mut callers = Vec::new();
    for (waiting, answer) in [1, 2, 0, 3, 4].into_iter().enumerate() {
        callers.push(tokio::spawn(call(&locks, &gate, answer)));
        until_status(&locks, 1, waiting).await;
    }
    callers[1].abort();
    callers[0].abort();
    gate.until_runs((2, 0)).await;
    gate.open();
    let results: Vec<_> = join_all(callers)
        .await
        .into_iter()
        .map(Result::ok)
        .collect();
    assert_eq!(results, [None, None, None, Some(3), Some(3)]);

    sleep(secs(59)).await;
    assert_eq!(call(&locks, &gate, 5).await, 3);
    sleep(secs(1)).await;
    assert_eq!(call(&locks, &gate, 5).await, 5);
}

#[tokio::test(start_paused = true)]
async fn branches_wait_for_each_other_but_nothing_waits_for_itself() {
    let locks = Locks::in_memory();
    let slow = |key: &str, answer: u8, work: u64| {
        locks.once(key).run(async move || {
            sleep(secs(work)).await;
            Ok::<_, Infallible>(answer)
        })
    };
    let (first, second) = tokio::join!(slow("a", 1, 100), slow("a", 2, 100));
    assert_eq!((first.unwrap(), second.unwrap()), (1, 1));
    let inside_a_run = locks
        .lock("outer")
        .run(async |_| tokio::join!(slow("b", 1, 5), slow("b", 2, 5)));
    assert!(matches!(inside_a_run.await, Ok((Ok(1), Ok(1)))));

    let recursive = locks.once("c").run(async || slow("c", 1, 0).await).await;
    assert!(
        recursive
            .unwrap_err()
            .to_string()
            .contains("wait for itself")
    );
}

#[tokio::test]
async fn a_result_that_no_longer_decodes_is_an_error_that_hides_it() {
    let locks = Locks::in_memory();
    locks
        .once("key")
        .run(async || Ok::<_, Infallible>("secret".to_owned()))
        .await
        .unwrap();
    let as_number = || locks.once("key").run(async || Ok::<u8, Infallible>(1));
    let error = as_number().await.unwrap_err();
    assert!(matches!(error, OnceError::Lock(Error::NoResult(_))));
    assert!(error.to_string().contains("`u8`") && !error.to_string().contains("secret"));
    assert!(locks.once("key").forget().await.unwrap());
    assert_eq!(as_number().await.unwrap(), 1);
    assert!(matches!(
        locks.once(("key", "")).forget().await,
        Err(Error::EmptyName)
    ));
}

#[tokio::test]
async fn a_float_comes_back_exactly() {
    let (locks, float) = (Locks::in_memory(), 0.000_149_829_835_452_878_79);
    let result = locks.once("key").run(async || Ok::<f64, Error>(float));
    assert_eq!(result.await.map_err(OnceError::merge).unwrap(), float);
}
