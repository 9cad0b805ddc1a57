//! Conveniences for tonic. The layers themselves serve gRPC without them.

use tonic::server::NamedService;
use tonic::{Code, Status};

use super::idempotency::IdempotencyService;
use super::{LockService, Rejection, grpc};
use crate::error::Error;

impl From<Rejection> for Status {
    fn from(rejection: Rejection) -> Self {
        let code = grpc::Code::of(rejection.status());
        Self::new(Code::from_i32(code as i32), rejection.to_string())
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        Rejection::Lock(error).into()
    }
}

impl<S: NamedService> NamedService for LockService<S> {
    const NAME: &'static str = S::NAME;
}

impl<S: NamedService> NamedService for IdempotencyService<S> {
    const NAME: &'static str = S::NAME;
}
