//! Reading a large record. It is a bare `HGET`, because Lua would copy and hash every byte of it.

use deadpool_redis::redis::{Cmd, ServerError, Value};

use super::call::Call;
use crate::store::redis::keys::Keys;
use crate::store::{Answer, Failure, Outcome};

/// `lua/record.lua` writes this field.
pub(super) fn encode(keys: &Keys, call: &Call) -> Cmd {
    Cmd::hget(keys.key(&call.command.name), "record")
}

pub(crate) fn decode(reply: Value) -> Result<Outcome, ServerError> {
    Ok(match reply {
        Value::BulkString(record) => Ok(Answer::Recorded(record.into())),
        Value::Nil => Ok(Answer::NotHeld),
        Value::ServerError(error) if error.code() == "WRONGTYPE" => Err(Failure::NotALock),
        Value::ServerError(error) => return Err(error),
        _ => Err(Failure::unexpected()),
    })
}
