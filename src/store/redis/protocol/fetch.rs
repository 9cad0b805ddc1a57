//! Reading a large record. It is a bare `HGET`, because Lua would copy and hash every byte of it.

use deadpool_redis::redis::{Cmd, Value};

use super::call::Call;
use crate::store::redis::keys::Keys;
use crate::store::{Answer, Failure, Op, Outcome};

pub(crate) fn applies(call: &Call) -> bool {
    matches!(call.command.op, Op::Fetch { .. })
}

/// `lua/record.lua` writes this field.
pub(super) fn encode(keys: &Keys, call: &Call) -> Cmd {
    Cmd::hget(keys.key(&call.command.name), "record")
}

pub(crate) fn decode(reply: Value) -> Outcome {
    match reply {
        Value::BulkString(record) => Ok(Answer::Recorded(record.into())),
        Value::Nil => Ok(Answer::NotHeld),
        _ => Err(Failure::unexpected()),
    }
}
