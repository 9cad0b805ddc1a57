//! The behaviour suite: written once, and run on every store.

mod fleet;
mod idempotency;
mod jobs;
mod kinds;
mod locks;
mod permits;

use std::panic::AssertUnwindSafe;

use axum_lock::{Builder, Kind, Locks};
use futures_util::future::LocalBoxFuture;
use futures_util::{FutureExt, StreamExt, stream};
use integration::deployment::{Deployment, Topology};
use integration::{eventually, ms, within};

use crate::support::{LEASE, until_idle};

type Case = (&'static str, fn(Pair) -> LocalBoxFuture<'static, ()>);

/// Two clients of one store. The embedded store has only one, so there they are the same.
#[derive(Clone)]
struct Pair {
    a: Locks,
    b: Locks,
}

macro_rules! cases {
    ($($case:ident),+ $(,)?) => {
        pub(super) const CASES: &[super::Case] = &[$((stringify!($case), |pair| Box::pin($case(pair)))),+];
    };
}
use cases;

pub async fn run(builder: Builder, url: Option<&str>) {
    let run_case = async |(name, case): &Case| {
        let builder = builder.clone().lease(LEASE).prefix(format!("lock:{name}:"));
        let pair = match url {
            Some(url) => Pair {
                a: builder.clone().connect(url).await.unwrap(),
                b: builder.connect(url).await.unwrap(),
            },
            None => Some(builder.in_memory())
                .map(|locks| Pair {
                    a: locks.clone(),
                    b: locks,
                })
                .unwrap(),
        };
        if !pair.a.supports(Kind::Fair)
            && kinds::CASES
                .iter()
                .chain(permits::CASES)
                .any(|(kind_case, _)| kind_case == name)
        {
            kinds::are_refused_with_the_reason(pair).await;
            return None;
        }
        let checked = async {
            within(ms(60_000), name, case(pair.clone())).await;
            until_idle(&pair.a).await;
            until_idle(&pair.b).await;
        };
        AssertUnwindSafe(checked)
            .catch_unwind()
            .await
            .err()
            .map(|_| *name)
    };
    let cases = stream::iter(
        locks::CASES
            .iter()
            .chain(kinds::CASES)
            .chain(permits::CASES)
            .chain(jobs::CASES)
            .chain(fleet::CASES)
            .chain(idempotency::CASES),
    );
    let failed: Vec<_> = cases
        .map(run_case)
        .buffer_unordered(6)
        .filter_map(std::future::ready)
        .collect()
        .await;
    assert!(failed.is_empty(), "these cases failed: {failed:#?}");
}

async fn run_on(topology: Topology) {
    let deployment = Deployment::start(topology).await;
    run(Locks::builder(), Some(&deployment.url())).await;
    eventually("no key is left", async || deployment.lock_keys().is_empty()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn embedded() {
    run(Locks::builder(), None).await;
}

macro_rules! on_topologies {
    ($($test:ident: $topology:ident),+) => {$(
        #[tokio::test(flavor = "multi_thread")]
        async fn $test() {
            run_on(Topology::$topology).await;
        }
    )+};
}

on_topologies!(single: Single, replica: Replica, sentinel: Sentinel, cluster: Cluster, replicated: Replicated, quorum: Quorum);
