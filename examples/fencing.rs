//! A holder that was paused past its lease still believes in its lock. The table refuses its write.

use std::error::Error;
use std::time::Duration;

use axum_lock::{Guard, Locks};
use rusqlite::Connection;

/// Stamps the row as it reads it, so that no earlier holder can write between this and `write`.
fn read(db: &Connection, guard: &Guard) -> rusqlite::Result<i64> {
    let sql = "UPDATE accounts SET fence = ?1 WHERE id = 7 AND fence <= ?1 RETURNING balance";
    db.query_row(sql, [guard.fence()], |row| row.get(0))
}

/// Returns whether the write was accepted.
fn write(db: &Connection, guard: &Guard, balance: i64) -> rusqlite::Result<bool> {
    let sql = "UPDATE accounts SET balance = ?2 WHERE id = 7 AND fence = ?1";
    Ok(db.execute(sql, [guard.fence(), balance])? == 1)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let db = Connection::open_in_memory()?;
    db.execute_batch(
        "CREATE TABLE accounts (id INTEGER PRIMARY KEY, balance BIGINT NOT NULL, fence BIGINT NOT NULL);
         INSERT INTO accounts VALUES (7, 100, 0);",
    )?;
    let locks = Locks::in_memory();

    let paused = locks
        .lock(("account", 7))
        .fixed_lease(Duration::from_millis(200))
        .await?;
    let stale_balance = read(&db, &paused)?;

    let successor = locks.lock(("account", 7)).await?;
    let accepted = write(&db, &successor, read(&db, &successor)? - 30)?;
    println!("token {}: accepted = {accepted}", successor.fence());

    let accepted = write(&db, &paused, stale_balance - 50)?;
    println!("token {}: accepted = {accepted}", paused.fence());
    assert_eq!(read(&db, &successor)?, 70);
    Ok(())
}
