use axum::Router;
use axum::body::Body;
use axum::http::{Request, StatusCode};
use axum::routing::post;
use axum_lock::{Error, Guard, Kind, LockLayer, Locks, Owner, Pass, Release};
use futures_util::future::join_all;
use integration::history::assert_serial;
use integration::{eventually, ms, within};
use tower::ServiceExt;

use super::Pair;
use crate::support::{LEASE, Log, SOON, assert_busy, queue};

const KINDS: [Kind; 4] = [Kind::Plain, Kind::Fair, Kind::Read, Kind::Write];

super::cases![
    any_two_kinds_exclude_and_wake_each_other,
    mixed_kinds_under_load_never_overlap,
    every_kind_is_renewed,
    a_waiting_writer_holds_back_new_readers,
    a_writer_re_enters_reads_and_downgrades,
    an_upgrade_fails_at_once,
    readers_that_arrive_together_keep_a_writer_out_until_the_last_has_left,
    a_pass_re_enters_until_both_sides_are_done,
    a_wrong_pass_re_enters_nothing,
];

pub async fn are_refused_with_the_reason(Pair { a, .. }: Pair) {
    let error = a.lock("x").kind(Kind::Read).await.unwrap_err();
    assert!(
        error.to_string().contains("a quorum serves plain locks"),
        "{error}"
    );
    assert!(matches!(
        a.lock("x").permits(2).await,
        Err(Error::Unsupported(_))
    ));
    assert!(
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(
            || LockLayer::new(&a, "x").permits(2)
        ))
        .is_err()
    );
    assert!(matches!(
        a.lock("x").await.unwrap().pass().await,
        Err(Error::Unsupported(_))
    ));
}

async fn any_two_kinds_exclude_and_wake_each_other(Pair { a, b }: Pair) {
    for (first, second) in KINDS
        .into_iter()
        .flat_map(|first| KINDS.map(|second| (first, second)))
    {
        let name = format!("{first}-{second}");
        let holder = a.lock(&name).kind(first).await.unwrap();
        let attempt = b.lock(&name).kind(second).no_wait().await;
        if (first, second) == (Kind::Read, Kind::Read) {
            assert!(attempt.unwrap().fence() > holder.fence());
            continue;
        }
        assert_busy(attempt);
        let (waiter, fence) = (queue(&b, b.lock(&name).kind(second)).await, holder.fence());
        drop(holder);
        assert!(within(SOON, &name, waiter).await.unwrap().unwrap().fence() > fence);
    }
}

async fn mixed_kinds_under_load_never_overlap(Pair { a, b }: Pair) {
    let log = Log::default();
    let task = async |index: usize| {
        let mut rng = fastrand::Rng::with_seed(index as u64);
        for _ in 0..20 {
            let kind = KINDS[rng.usize(..4)];
            let guard = [&a, &b][index % 2].lock("x").kind(kind).await.unwrap();
            log.hold(&guard, kind == Kind::Read, tokio::task::yield_now())
                .await;
        }
    };
    join_all((0..12).map(task)).await;
    assert_eq!(log.len(), 240);
    assert_serial(&log.holds());
}

async fn every_kind_is_renewed(Pair { a, b }: Pair) {
    let hold = async |kind: Kind| {
        let holder = a.lock(kind.to_string()).kind(kind).await.unwrap();
        assert_busy(
            b.lock(kind.to_string())
                .kind(Kind::Write)
                .wait(2 * LEASE)
                .await,
        );
        assert_eq!(holder.release().await, Release::Released);
    };
    join_all(KINDS.map(hold)).await;
}

async fn a_waiting_writer_holds_back_new_readers(Pair { a, b }: Pair) {
    for (name, writer_side) in [("near", &a), ("far", &b)] {
        let reader = a.lock(name).kind(Kind::Read).await.unwrap();
        let writer = queue(writer_side, writer_side.lock(name).kind(Kind::Write)).await;
        for locks in [&a, &b] {
            eventually("new readers are refused", async || {
                locks.lock(name).kind(Kind::Read).no_wait().await.is_err()
            })
            .await;
        }
        let late_reader = queue(&b, b.lock(name).kind(Kind::Read)).await;
        drop(
            reader
                .owner()
                .lock(name)
                .kind(Kind::Read)
                .no_wait()
                .await
                .unwrap(),
        );
        drop(reader);
        let fence = writer.await.unwrap().unwrap().fence();
        assert!(late_reader.await.unwrap().unwrap().fence() > fence);
    }
}

async fn a_writer_re_enters_reads_and_downgrades(Pair { a, b }: Pair) {
    let owner = Owner::new(&a);
    let write = owner.lock("x").kind(Kind::Write).await.unwrap();
    drop(owner.lock("x").kind(Kind::Write).no_wait().await.unwrap());
    let read = owner.lock("x").kind(Kind::Read).no_wait().await.unwrap();
    let others = [
        queue(&a, a.lock("x").kind(Kind::Read)).await,
        queue(&b, b.lock("x").kind(Kind::Read)).await,
    ];
    drop(write);
    for other in others {
        drop(
            within(SOON, "another reader", other)
                .await
                .unwrap()
                .unwrap(),
        );
    }
    assert_busy(b.lock("x").kind(Kind::Write).wait(2 * LEASE).await);
    assert_eq!(read.release().await, Release::Released);
}

async fn an_upgrade_fails_at_once(Pair { a, .. }: Pair) {
    let read = a.lock("x").kind(Kind::Read).await.unwrap();
    for kind in [Kind::Plain, Kind::Fair, Kind::Write] {
        assert!(matches!(
            read.owner().lock("x").kind(kind).await,
            Err(Error::Upgrade)
        ));
    }
}

/// Calls a service under `layer` with a pass, and returns the guard that its handler had.
async fn call(layer: LockLayer, name: &str, pass: &str) -> Result<Guard, StatusCode> {
    let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel();
    let handler = move |guard: Guard| async move { sender.send(guard).unwrap() };
    let app = Router::new().route("/{name}", post(handler).route_layer(layer.no_wait()));
    let request = Request::post(format!("/{name}"))
        .header(Pass::HEADER, pass)
        .body(Body::empty())
        .unwrap();
    let status = app.oneshot(request).await.unwrap().status();
    receiver.try_recv().map_err(|_| status)
}

fn accepting(locks: &Locks) -> LockLayer {
    LockLayer::new(locks, "{name}").accept_passes()
}

async fn a_pass_re_enters_until_both_sides_are_done(Pair { a, b }: Pair) {
    let visit = async |kind: Kind| {
        let name = kind.to_string();
        let host = a.lock(&name).kind(kind).await.unwrap();
        let outsider = queue(
            &a,
            a.lock(&name).kind(if kind == Kind::Plain {
                kind
            } else {
                Kind::Write
            }),
        )
        .await;
        let pass = host.pass().await.unwrap();
        // Past a lease, so that the pass has had to be renewed.
        assert_busy(b.lock(&name).wait(LEASE + ms(200)).await);
        let guest = call(accepting(&b).kind(kind), &name, pass.as_str())
            .await
            .unwrap();
        let back = call(
            accepting(&a).kind(kind),
            &name,
            guest.pass().await.unwrap().as_str(),
        )
        .await
        .unwrap();
        assert_eq!([guest.fence(), back.fence()], [host.fence(); 2]);

        assert_eq!(host.release().await, Release::Released);
        assert_eq!(back.release().await, Release::Released);
        assert_busy(b.lock(&name).wait(LEASE + ms(200)).await);
        assert!(!outsider.is_finished());
        assert_eq!(guest.release().await, Release::Released);
        drop(
            within(SOON, "the outsider", outsider)
                .await
                .unwrap()
                .unwrap(),
        );
    };
    join_all(KINDS.map(visit)).await;
}

async fn a_wrong_pass_re_enters_nothing(Pair { a, b }: Pair) {
    let earlier = a.lock("x").await.unwrap();
    let stale = earlier.pass().await.unwrap();
    earlier.release().await;
    let (host, other) = (a.lock("x").await.unwrap(), a.lock("y").await.unwrap());
    let (good, foreign) = (host.pass().await.unwrap(), other.pass().await.unwrap());
    let forged = format!(
        "{}{}",
        &good.as_str()[..good.as_str().len() - 32],
        "0".repeat(32)
    );
    let retagged = format!("{}{}", &good.as_str()[..16], &foreign.as_str()[16..]);
    let inflated = good
        .as_str()
        .replace(&host.fence().to_string(), &i64::MAX.to_string());
    for pass in [
        stale.as_str(),
        foreign.as_str(),
        &forged,
        &retagged,
        &inflated,
        "",
        "nonsense",
    ] {
        assert_eq!(
            call(accepting(&b), "x", pass).await.unwrap_err(),
            StatusCode::CONFLICT,
            "{pass}"
        );
    }
    assert_eq!(
        call(LockLayer::new(&b, "{name}"), "x", good.as_str())
            .await
            .unwrap_err(),
        StatusCode::CONFLICT
    );
    drop(
        call(
            accepting(&b),
            "x",
            &format!("{}, {}", foreign.as_str(), good.as_str()),
        )
        .await
        .unwrap(),
    );
}

async fn readers_that_arrive_together_keep_a_writer_out_until_the_last_has_left(
    Pair { a, b }: Pair,
) {
    let writer = b.lock("x").kind(Kind::Write).await.unwrap();
    let mut waiting = Vec::new();
    for _ in 0..20 {
        waiting.push(queue(&a, a.lock("x").kind(Kind::Read)).await);
    }
    // One of these is asking the store for the others.
    waiting.drain(..3).for_each(|reader| reader.abort());
    drop(writer);
    let mut readers = Vec::from_iter(
        join_all(waiting)
            .await
            .into_iter()
            .map(|reader| reader.unwrap().unwrap()),
    );
    readers.sort_by_key(Guard::fence);
    assert!(
        readers
            .windows(2)
            .all(|pair| pair[0].fence() < pair[1].fence())
    );

    let last = readers.pop().unwrap();
    join_all(readers.into_iter().map(Guard::release)).await;
    tokio::time::sleep(2 * LEASE).await;
    assert_busy(b.lock("x").kind(Kind::Write).no_wait().await);
    let fence = last.fence();
    assert_eq!(last.release().await, Release::Released);
    assert!(b.lock("x").kind(Kind::Write).await.unwrap().fence() > fence);
}
