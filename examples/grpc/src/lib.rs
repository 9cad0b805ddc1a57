//! A tonic service that handles one call at a time for each account, across all its replicas.

use axum_lock::{Guard, IdempotencyLayer, IdempotencyService, LockLayer, LockService, Locks};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use tonic::{Request, Response, Status, Streaming};
use tower::ServiceBuilder;

use self::proto::ledger_server::{Ledger, LedgerServer};
use self::proto::{Amount, Receipt};

#[allow(missing_docs, reason = "it is generated")]
pub mod proto {
    tonic::include_proto!("ledger");
}

/// The service, for tonic's `add_service` or for a route of axum.
pub fn service(locks: &Locks) -> IdempotencyService<LockService<LedgerServer<Books>>> {
    // A real service takes the caller from an interceptor that has authenticated it.
    let idempotency = IdempotencyLayer::api(locks, |parts| {
        Some(parts.headers.get("caller")?.to_str().ok()?.to_owned())
    });
    ServiceBuilder::new()
        .layer(idempotency.key_optional())
        .layer(LockLayer::new(locks, "account:{metadata.account}"))
        .service(LedgerServer::new(Books))
}

/// The handlers.
pub struct Books;

fn fence<T>(request: &Request<T>) -> Result<i64, Status> {
    let guard = Guard::of(request.extensions());
    Ok(guard
        .ok_or_else(|| Status::internal("no lock is held"))?
        .fence())
}

/// A real service would write the amount to its database here, along with the token.
fn book(Amount { cents }: Amount, fence: i64) -> Result<Receipt, Status> {
    match cents {
        ..=0 => Err(Status::invalid_argument(format!(
            "booking {fence} is not positive"
        ))),
        1_000_000.. => Err(Status::resource_exhausted(format!(
            "booking {fence} is over today's limit"
        ))),
        _ => Ok(Receipt { cents, fence }),
    }
}

#[tonic::async_trait]
impl Ledger for Books {
    type SessionStream = BoxStream<'static, Result<Receipt, Status>>;

    async fn deposit(&self, request: Request<Amount>) -> Result<Response<Receipt>, Status> {
        book(*request.get_ref(), fence(&request)?).map(Response::new)
    }

    async fn session(
        &self,
        request: Request<Streaming<Amount>>,
    ) -> Result<Response<Self::SessionStream>, Status> {
        let fence = fence(&request)?;
        let receipts = request.into_inner().map(move |amount| book(amount?, fence));
        Ok(Response::new(receipts.boxed()))
    }
}
