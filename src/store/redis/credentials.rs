//! Logins that change while the application runs, such as IAM and Entra tokens.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use deadpool_redis::redis::{BasicAuth, RedisResult, StreamingCredentialsProvider};
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tower::BoxError;

use crate::backoff::Backoff;
use crate::error::ConnectError;

/// How long the application's provider may take to answer.
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);
/// The longest pause after it fails.
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(10);

/// A user and a password or token, as [`Builder::credentials`](crate::Builder::credentials) supplies
/// them.
#[derive(Clone)]
pub struct Credentials {
    user: String,
    password: String,
    refresh_after: Duration,
}

impl Credentials {
    /// Credentials that are used for a minute before the provider is asked again. For a server that
    /// has only a password, the user is `default`.
    pub fn new(user: impl Into<String>, password: impl Into<String>) -> Self {
        Self {
            user: user.into(),
            password: password.into(),
            refresh_after: Duration::from_mins(1),
        }
    }

    /// Asks the provider again after this long. Choose a time well before the token expires. It is
    /// kept between a second and a day.
    #[must_use]
    pub fn refresh_after(self, time: Duration) -> Self {
        let refresh_after = time.clamp(Duration::from_secs(1), Duration::from_hours(24));
        Self {
            refresh_after,
            ..self
        }
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials")
            .field("user", &self.user)
            .finish_non_exhaustive()
    }
}

type Fetch = dyn Fn() -> BoxFuture<'static, Result<Credentials, BoxError>> + Send + Sync;

/// The application's function, and its latest answer, which all connections share.
pub(crate) struct Provider {
    fetch: Box<Fetch>,
    /// Held while the function runs, so that connections which open together call it once.
    fetching: tokio::sync::Mutex<()>,
    latest: Mutex<Option<Fetched>>,
}

#[derive(Clone)]
pub(super) struct Fetched {
    credentials: Credentials,
    refresh_at: Instant,
}

impl Provider {
    pub(crate) fn new<F, E>(fetch: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Credentials, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        Self {
            fetch: Box::new(move || fetch().map(|result| result.map_err(Into::into)).boxed()),
            fetching: tokio::sync::Mutex::default(),
            latest: Mutex::default(),
        }
    }

    /// Credentials for a new connection. While the function fails, the last ones may still work.
    pub(super) async fn login(self: &Arc<Self>) -> Result<CredentialStream, ConnectError> {
        let first = match self.current().await {
            Ok(fetched) => fetched,
            Err(error) => self.latest.lock().clone().ok_or(error)?,
        };
        Ok(CredentialStream {
            provider: self.clone(),
            first,
        })
    }

    /// Has the next connection ask the function, because a server has refused the credentials.
    pub(super) fn expire(&self) {
        *self.latest.lock() = None;
    }

    async fn current(&self) -> Result<Fetched, ConnectError> {
        let _only_caller = self.fetching.lock().await;
        let latest = self.latest.lock().clone();
        if let Some(latest) = latest
            && Instant::now() < latest.refresh_at
        {
            return Ok(latest);
        }
        let credentials = timeout(FETCH_TIMEOUT, (self.fetch)())
            .await
            .unwrap_or_else(|elapsed| Err(elapsed.into()))
            .map_err(|error| {
                ConnectError::transient(format_args!("the credentials provider failed: {error}"))
            })?;
        let fetched = Fetched {
            refresh_at: Instant::now() + credentials.refresh_after,
            credentials,
        };
        *self.latest.lock() = Some(fetched.clone());
        Ok(fetched)
    }

    /// Waits until `last` is due to be replaced, and then until the function answers.
    async fn after(&self, last: &Fetched) -> Fetched {
        sleep_until(last.refresh_at).await;
        let mut backoff = Backoff::default();
        loop {
            match self.current().await {
                Ok(fetched) => return fetched,
                Err(error) if backoff.failures() == 0 => {
                    tracing::warn!(%error, "cannot refresh the credentials for Redis");
                }
                Err(_) => {}
            }
            sleep(backoff.next(MAX_RETRY_PAUSE)).await;
        }
    }
}

/// One connection's credentials. redis-rs logs in with the first, and sends `AUTH` for each later one.
pub(super) struct CredentialStream {
    provider: Arc<Provider>,
    first: Fetched,
}

impl StreamingCredentialsProvider for CredentialStream {
    fn subscribe(&self) -> BoxStream<'static, RedisResult<BasicAuth>> {
        let start = (self.provider.clone(), self.first.clone());
        let later = stream::unfold(start, |(provider, last)| async move {
            let next = provider.after(&last).await;
            Some((next.clone(), (provider, next)))
        });
        stream::iter([self.first.clone()])
            .chain(later)
            .map(|Fetched { credentials, .. }| {
                Ok(BasicAuth::new(credentials.user, credentials.password))
            })
            .boxed()
    }
}
