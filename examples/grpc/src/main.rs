//! Serves the ledger. Start several with one `REDIS_URL` and different `PORT`s, or one with neither.
//!
//! ```sh
//! cargo run -p grpc-example
//! grpcurl -plaintext -proto examples/grpc/ledger.proto -H 'account: 7' -H 'caller: me' \
//!   -H 'idempotency-key: first' -d '{"cents": 500}' 127.0.0.1:50051 ledger.Ledger/Deposit
//! ```

use std::env;
use std::time::Duration;

use axum_lock::Locks;
use tonic::transport::Server;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let builder = Locks::builder()
        .lease(Duration::from_secs(3))
        .wait(Duration::from_secs(1));
    let locks = match env::var("REDIS_URL") {
        Ok(url) => builder.connect(url).await?,
        Err(_) => builder.in_memory(),
    };
    let port: u16 = env::var("PORT").map_or(Ok(50051), |port| port.parse())?;
    println!("serving on 127.0.0.1:{port}");
    Server::builder()
        .add_service(grpc_example::service(&locks))
        .serve_with_shutdown(([127, 0, 0, 1], port).into(), async {
            _ = tokio::signal::ctrl_c().await;
        })
        .await?;
    locks.shutdown().await;
    Ok(())
}
