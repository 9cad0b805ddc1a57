//! Readers of one process that share a holder in Redis.

use std::time::Duration;

use axum_lock::{Acquire, Error, Kind, Locks};
use integration::server::Server;
use integration::{eventually, ms};

use crate::support::*;

fn read(locks: &Locks) -> Acquire {
    locks.lock("x").kind(Kind::Read)
}

#[tokio::test]
async fn a_reader_that_is_cancelled_while_it_asks_for_its_group_does_not_free_the_groups_lock() {
    let (server, proxy) = proxied().await;
    let (locks, writer) = (connect(proxy.url()).await, connect(server.url()).await);
    let first = read(&locks).await.unwrap();
    proxy.delay(ms(400));
    let (asker, follower) = (
        queue(&locks, read(&locks)).await,
        queue(&locks, read(&locks)).await,
    );
    eventually("Redis has granted it", async || {
        server.run::<u32>("HLEN lock:x") == 3
    })
    .await;
    asker.abort();
    let _reading = follower.await.unwrap().unwrap();
    first.release().await;
    assert_busy(writer.lock("x").no_wait().await);
}

#[tokio::test]
async fn an_asker_that_is_not_polled_does_not_hold_up_the_other_readers() {
    let server = Server::start("").await;
    let locks = connect(server.url()).await;
    let _first = read(&locks).await.unwrap();
    let mut paused = read(&locks).into_future();
    assert!(futures_util::poll!(&mut paused).is_pending());
    drop(read(&locks).wait(SOON).await.unwrap());
}

#[tokio::test]
async fn a_reader_that_is_polled_late_does_not_enter_on_its_groups_old_grant() {
    let server = Server::start("").await;
    let (locks, writer) = (connect(server.url()).await, connect(server.url()).await);
    let first = read(&locks).await.unwrap();
    let (mut asker, mut late) = (
        read(&locks).into_future(),
        read(&locks).wait(ms(500)).into_future(),
    );
    assert!(futures_util::poll!(&mut asker).is_pending());
    assert!(futures_util::poll!(&mut late).is_pending());
    drop((asker.await.unwrap(), first));
    assert!(writer.force_release("x").await.unwrap());
    let _writing = writer.lock("x").await.unwrap();
    // The grant's age is what is tested.
    tokio::time::sleep(ms(1100)).await;
    let result = late.await;
    assert!(result.is_err(), "{result:?}");
}

#[tokio::test]
async fn a_shutdown_refuses_a_reader_whose_asker_may_outlast_it() {
    let server = Server::start("").await;
    let (locks, writer) = (connect(server.url()).await, connect(server.url()).await);
    let _writing = writer.lock("x").await.unwrap();
    let _earlier = queue(&locks, read(&locks)).await;
    until_asleep(&server, "lock:x").await;
    let working = locks.lock("other").await.unwrap();
    let asker = working.owner().lock("x").kind(Kind::Read).wait(2 * SOON);
    let _asker = queue(&locks, asker).await;
    let member = queue(&locks, read(&locks)).await;
    let closing = locks.clone();
    tokio::spawn(async move { closing.shutdown().await });
    let result = integration::within(SOON / 2, "the refusal", member).await;
    assert!(matches!(result, Ok(Err(Error::ShuttingDown))), "{result:?}");
}

/// A group's asker and another member, both refused by Redis and told so. A writer must hold the lock.
async fn refused_pair(
    server: &Server,
    locks: &Locks,
    wait: Duration,
) -> [<Acquire as IntoFuture>::IntoFuture; 2] {
    // A reader that has no rival in its process asks alone.
    drop(queue(locks, read(locks)).await);
    let [mut asker, mut member] = [(); 2].map(|()| read(locks).wait(wait).into_future());
    let refused = async {
        eventually("the group has its place", async || {
            server.run::<u32>("ZCARD lock:%%readers:lock:x") == 2
        })
        .await;
        until_asleep(server, "lock:x").await;
    };
    tokio::select! {
        biased;
        _ = &mut asker => panic!("the writer has the lock"),
        _ = &mut member => panic!("the writer has the lock"),
        () = refused => {}
    }
    [asker, member]
}

#[tokio::test]
async fn a_reader_that_is_not_polled_does_not_keep_the_lock_after_its_group_has_finished() {
    let server = Server::start("").await;
    let (locks, writer) = (connect(server.url()).await, connect(server.url()).await);
    let writing = writer.lock("x").await.unwrap();
    let [asker, _paused] = refused_pair(&server, &locks, SOON).await;
    drop(writing);
    drop(asker.await.unwrap());
    drop(writer.lock("x").wait(SOON).await.unwrap());
}

#[tokio::test]
async fn readers_keep_their_place_through_a_short_pause() {
    let server = Server::start("").await;
    let (locks, writer) = (connect(server.url()).await, connect(server.url()).await);
    let writing = writer.lock("x").await.unwrap();
    let [asker, mut member] = refused_pair(&server, &locks, SOON).await;
    let _later_writer = queue(&writer, writer.lock("x").kind(Kind::Write)).await;
    // The pause is what is tested. The member is the first to wake from it.
    tokio::time::sleep(ms(1100)).await;
    assert!(futures_util::poll!(&mut member).is_pending());
    drop(writing);
    drop(tokio::try_join!(biased; asker, member).unwrap());
}

#[tokio::test]
async fn a_reader_whose_wait_ends_in_a_pause_is_told_that_the_lock_is_busy() {
    let server = Server::start("").await;
    let (locks, writer) = (connect(server.url()).await, connect(server.url()).await);
    let _writing = writer.lock("x").await.unwrap();
    let [_asker, member] = refused_pair(&server, &locks, ms(2000)).await;
    // The pause is what is tested.
    tokio::time::sleep(ms(2100)).await;
    assert_busy(member.await);
}
