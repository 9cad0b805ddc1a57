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
    /// Connects to Redis with the default settings, and takes and releases a lock to check that it works.
    ///
    /// That takes a second if the server has only just started, and about three if it has only just been
    /// promoted. After this has returned, the `Locks` reconnects by itself whenever it has to. If the master
    /// answers but no majority of the sentinels or nodes confirms it, this returns after about six seconds
    /// with a [status](Self::status) that is not ready.
    ///
    /// # Errors
    ///
    /// Fails if the [`Address`] is malformed, or if Redis cannot be reached, refuses the credentials or
    /// refuses the lock. It also fails if the server is unfit for locks: it is a replica or one of two active
    /// masters, it evicts keys, or it lacks RESP3 or scripts.
    pub async fn connect(address: impl Into<Address>) -> Result<Self, ConnectError> {
        Self::builder().connect(address).await
    }

    /// Returns at once, and connects in the background for as long as it takes. Until then the
    /// [status](Self::status) is not ready and says why. A request that needs a lock waits for Redis for up
    /// to 10 s, and then gets 503.
    ///
    /// # Errors
    ///
    /// If the [`Address`] is malformed, or this is called outside a tokio runtime.
    pub fn connect_lazy(address: impl Into<Address>) -> Result<Self, ConnectError> {
        Self::builder().connect_lazy(address)
    }

    /// Keeps locks and records in this process's memory, with no Redis. Use it in tests, or in an application
    /// that has only one replica. Its locks do not exclude any other process.
    pub fn in_memory() -> Self {
        Self::builder().in_memory()
    }

    /// Returns a [`Builder`] with the default settings.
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
    /// Sets the [lease](crate::guide::concepts#leases): how long a lock stays taken after its holder has
    /// crashed. A living holder's lease is renewed whenever a third of it has passed. The default is 30 s.
    ///
    /// # Panics
    ///
    /// If it is under 10 ms.
    #[track_caller]
    pub fn lease(mut self, lease: Duration) -> Self {
        self.settings.lease = checked_lease(lease);
        self
    }

    /// Sets how long a request waits for all of its locks together, before it gets 409. The default is 10 s.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.settings.wait = clamp_duration(wait);
        self
    }

    /// Sets the maximum hold time. A request that holds a lock for longer loses it, and is stopped. The
    /// default is 5 minutes. Jobs have no such limit.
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

    /// Sets the text in front of every key in Redis. The default is `lock:`. Use an empty prefix to share
    /// locks with a Redisson application that has none.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.redis.prefix = prefix.into();
        self
    }

    /// Connects even to a server whose `maxmemory-policy` evicts keys. If it evicts a held lock, a second
    /// holder gets in, and only the fencing token protects you.
    pub fn allow_eviction(mut self) -> Self {
        self.redis.allow_eviction = true;
        self
    }

    /// Turns the [failover rule](crate::guide::failover#the-rule) off, so that taking a lock does not wait
    /// for Redis's replicas. A failover may then let in a second holder.
    pub fn without_replica_ack(mut self) -> Self {
        self.redis.replica_ack = false;
        self
    }

    /// Authenticates with credentials that change, such as IAM or Entra tokens, instead of those in the
    /// address.
    ///
    /// `provider` is called before the first connection, when its last credentials are [due to be
    /// refreshed](Credentials::refresh_after), and when Redis has refused them. It has 10 s to return. Open
    /// connections authenticate again with each new set of credentials.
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

    /// Sets separate credentials for the sentinels. Without this, sentinels that require credentials get
    /// those of the data nodes.
    ///
    /// This needs the feature `sentinel`.
    #[cfg(feature = "sentinel")]
    pub fn sentinel_login(mut self, user: Option<&str>, password: impl Into<String>) -> Self {
        self.redis.sentinel_login = Some((user.map(str::to_owned), password.into()));
        self
    }

    /// Trusts this certificate authority, in PEM, instead of the system's. For a server with a self-signed
    /// certificate, give that certificate.
    ///
    /// This needs the feature `tls`.
    #[cfg(feature = "tls")]
    pub fn tls_ca(mut self, certificate: impl Into<Vec<u8>>) -> Self {
        self.redis.tls_ca = Some(certificate.into());
        self
    }

    /// Presents this client certificate and key, both in PEM.
    ///
    /// This needs the feature `tls`.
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
    /// Fails in the same cases as [`Locks::connect`].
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
    /// Fails in the same cases as [`Locks::connect_lazy`].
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
