//! Making a `Locks`.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tower::BoxError;

use super::faults::Faults;
use super::locks::Locks;
use crate::config::{Settings, checked_lease, clamp_duration};
use crate::error::ConnectError;
use crate::store::ReconnectEpoch;
use crate::store::memory::MemoryStore;
use crate::store::redis::{self, Address, Credentials, Provider, Starting};

impl Locks {
    /// Connects to Redis with the default settings, and takes and frees a lock to see that it works.
    ///
    /// That takes a second if the server has only just started, and about three if it has only just
    /// been promoted. Later outages are ridden out. If the master answers but no majority confirms
    /// it, this returns after about six seconds with a [status](Self::status) that is not ready.
    ///
    /// # Errors
    ///
    /// If the [`Address`] is malformed, or Redis cannot be reached, refuses the login or refuses the
    /// lock. Also if the server is unfit for locks: it is a replica or one of two active masters, it
    /// evicts keys, or it lacks RESP3 or scripts.
    pub async fn connect(address: impl Into<Address>) -> Result<Self, ConnectError> {
        Self::builder().connect(address).await
    }

    /// Returns at once, and connects in the background for as long as it takes. Until then the
    /// [status](Self::status) is not ready and says why, and requests that need a lock get 503.
    ///
    /// # Errors
    ///
    /// If the [`Address`] is malformed, or this is called outside a tokio runtime.
    pub fn connect_lazy(address: impl Into<Address>) -> Result<Self, ConnectError> {
        Self::builder().connect_lazy(address)
    }

    /// Keeps locks and records in this process. They exclude nothing outside it.
    pub fn in_memory() -> Self {
        Self::builder().in_memory()
    }

    /// Starts from the default settings.
    pub fn builder() -> Builder {
        Builder {
            settings: Settings::default(),
            redis: redis::Options::default(),
        }
    }
}

/// Makes a [`Locks`] with settings other than the defaults.
///
/// ```no_run
/// # async fn example() -> Result<(), axum_lock::ConnectError> {
/// use std::time::Duration;
///
/// let locks = axum_lock::Locks::builder()
///     .lease(Duration::from_secs(10))
///     .prefix("billing:lock:")
///     .connect("redis://127.0.0.1")
///     .await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Builder {
    settings: Settings,
    redis: redis::Options,
}

impl Builder {
    /// How long a lock outlives a holder that crashes. It is renewed at a third of this. The
    /// default is 30 s.
    ///
    /// # Panics
    ///
    /// If it is under 10 ms.
    #[track_caller]
    pub fn lease(mut self, lease: Duration) -> Self {
        self.settings.lease = checked_lease(lease);
        self
    }

    /// How long a request waits for its locks, in all. The default is 10 s.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.settings.wait = clamp_duration(wait);
        self
    }

    /// How long a request may hold a lock before it loses it. The default is 5 minutes.
    pub fn longest_hold(mut self, longest_hold: Duration) -> Self {
        self.settings.longest_hold = clamp_duration(longest_hold);
        self
    }

    /// The most bytes in a name, without the prefix. The default is 512.
    pub fn max_name_len(mut self, bytes: usize) -> Self {
        self.settings.max_name_len = bytes;
        self
    }

    /// The most names that a request may hold, or a job may ask for at once. The default is 64.
    pub fn max_names(mut self, names: usize) -> Self {
        self.settings.max_names = names;
        self
    }

    /// The most waiters on one name in this process. The default is 10,000.
    pub fn max_waiters(mut self, waiters: usize) -> Self {
        self.settings.max_waiters = waiters;
        self
    }

    /// The most bytes of request bodies that the layers keep in memory, over all requests. A request
    /// whose body does not fit gets 503 at once. A body that is alone may be as large as its own
    /// limit allows. The default is 256 MiB.
    pub fn body_budget(mut self, bytes: usize) -> Self {
        self.settings.body_budget = bytes;
        self
    }

    /// What every key starts with. The default is `lock:`; an empty one shares Redisson's bare names.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.redis.prefix = prefix.into();
        self
    }

    /// Connects even to a server whose `maxmemory-policy` evicts keys. If it evicts a held lock, a
    /// second holder gets in, and only the fencing token protects.
    pub fn allow_eviction(mut self) -> Self {
        self.redis.allow_eviction = true;
        self
    }

    /// Does not wait for replicas to acknowledge a lock, and asks for no proof that the master is
    /// still master. A failover may then let in a second holder.
    pub fn without_replica_ack(mut self) -> Self {
        self.redis.replica_ack = false;
        self
    }

    /// Logs in with credentials that change, such as IAM or Entra tokens, instead of those in the
    /// address.
    ///
    /// `provider` is called before the first connection, when its last answer is
    /// [due to be refreshed](Credentials::refresh_after), and when Redis has refused that answer. It
    /// has 10 s to return. Open connections log in again with each new answer.
    ///
    /// ```no_run
    /// # async fn fetch_token() -> std::io::Result<String> { Ok(String::new()) }
    /// # async fn example() -> Result<(), axum_lock::ConnectError> {
    /// use axum_lock::{Credentials, Locks};
    ///
    /// let locks = Locks::builder()
    ///     .credentials(|| async { fetch_token().await.map(|token| Credentials::new("app", token)) })
    ///     .connect("redis://127.0.0.1")
    ///     .await?;
    /// # Ok(()) }
    /// ```
    pub fn credentials<F, E>(mut self, provider: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Credentials, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        self.redis.credentials = Some(Arc::new(Provider::new(provider)));
        self
    }

    /// The sentinels' own login. Without it, sentinels that ask for a login get that of the data
    /// nodes.
    #[cfg(feature = "sentinel")]
    pub fn sentinel_login(mut self, user: Option<&str>, password: impl Into<String>) -> Self {
        self.redis.sentinel_login = Some((user.map(str::to_owned), password.into()));
        self
    }

    /// Trusts this certificate authority, in PEM, instead of the system's. For a server with a
    /// self-signed certificate, give that certificate.
    #[cfg(feature = "tls")]
    pub fn tls_ca(mut self, certificate: impl Into<Vec<u8>>) -> Self {
        self.redis.tls_ca = Some(certificate.into());
        self
    }

    /// Presents this client certificate and key, both in PEM.
    #[cfg(feature = "tls")]
    pub fn tls_identity(
        mut self,
        certificate: impl Into<Vec<u8>>,
        key: impl Into<Vec<u8>>,
    ) -> Self {
        self.redis.tls_identity = Some((certificate.into(), key.into()));
        self
    }

    /// Connects with these settings, as [`Locks::connect`] does.
    ///
    /// # Errors
    ///
    /// As for [`Locks::connect`].
    pub async fn connect(self, address: impl Into<Address>) -> Result<Locks, ConnectError> {
        let settings = self.settings;
        let (starting, epoch) = self.start(address.into())?;
        starting.wait().await?;
        let locks = on_redis(starting, epoch, settings);
        if let Err(cause) = locks.engine.store.backend().health() {
            tracing::warn!(%cause, "connected to Redis, but not ready");
        }
        Ok(locks)
    }

    /// Connects in the background with these settings, as [`Locks::connect_lazy`] does.
    ///
    /// # Errors
    ///
    /// As for [`Locks::connect_lazy`].
    pub fn connect_lazy(self, address: impl Into<Address>) -> Result<Locks, ConnectError> {
        let settings = self.settings;
        let (starting, epoch) = self.start(address.into())?;
        Ok(on_redis(starting, epoch, settings))
    }

    fn start(self, address: Address) -> Result<(Starting, Arc<ReconnectEpoch>), ConnectError> {
        let (epoch, timeout) = (
            Arc::<ReconnectEpoch>::default(),
            self.settings.store_timeout(),
        );
        Ok((
            Starting::new(address, self.redis, timeout, epoch.clone())?,
            epoch,
        ))
    }

    /// Uses the in-memory store with these settings. See [`Locks::in_memory`].
    pub fn in_memory(self) -> Locks {
        self.in_memory_with_faults().0
    }

    /// Uses the in-memory store, and also returns the [`Faults`] with which a test makes it fail.
    pub fn in_memory_with_faults(self) -> (Locks, Faults) {
        let store = Arc::new(MemoryStore::new());
        let locks = Locks::new(store.clone(), Arc::default(), self.settings);
        (locks.clone(), Faults { locks, store })
    }
}

fn on_redis(starting: Starting, epoch: Arc<ReconnectEpoch>, settings: Settings) -> Locks {
    let locks = Locks::new(starting.into_store(), epoch, settings);
    let host = locks.fleet.host();
    tracing::info!(client = %locks.engine.client, pid = std::process::id(), host, "using Redis for locks");
    locks
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("settings", &self.settings)
            .field("prefix", &self.redis.prefix)
            .finish_non_exhaustive()
    }
}
