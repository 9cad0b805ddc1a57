//! Opening connections: the transport, the protocol version and the login.
//!
//! Every connection speaks RESP3, which is what reports a closed socket at once.

#[cfg(feature = "tls")]
mod tls;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use deadpool_redis::redis::aio::MultiplexedConnection;
use deadpool_redis::redis::io::tcp::TcpSettings;
use deadpool_redis::redis::{
    self, AsyncConnectionConfig, ConnectionAddr, ConnectionInfo, ErrorKind, Pipeline,
    ProtocolVersion, PushInfo, RedisConnectionInfo, RedisError, RedisResult, Value,
};
use deadpool_redis::{Manager, Pool, PoolError};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::timeout;

use super::credentials::Provider;
use super::endpoint::Endpoint;
use super::options::Options;
use super::protocol::errors;
use super::task::Task;
use crate::error::ConnectError;

const OVERLAP_AFTER: Duration = Duration::from_millis(750);

/// An open connection. Clones share its socket, which closes with the last of them.
#[derive(Clone)]
pub(super) struct Connection {
    pub(super) redis: MultiplexedConnection,
    /// Drives a TLS connection. redis-rs keeps the task of any other.
    _driver: Option<Arc<Task>>,
}

impl Connection {
    /// Returns a reply for each command. A command that Redis refused has its error as its reply.
    pub(super) async fn send(&mut self, mut pipeline: Pipeline) -> RedisResult<Vec<Value>> {
        pipeline.ignore_errors().query_async(&mut self.redis).await
    }
}

#[derive(Clone)]
struct Login {
    /// The database, and the user and password unless there is a provider.
    settings: RedisConnectionInfo,
    provider: Option<Arc<Provider>>,
}

/// Opens connections to any server of one deployment.
#[derive(Clone)]
pub(super) struct Dialer {
    /// The first host of the address, whose transport serves for all.
    seed: ConnectionInfo,
    /// Each is tried if the server refuses the one before it.
    logins: Vec<Login>,
    #[cfg(feature = "tls")]
    tls: Option<tls::Connector>,
    timeout: Duration,
}

impl Dialer {
    pub(super) fn new(
        seeds: &[ConnectionInfo],
        options: &Options,
        timeout: Duration,
    ) -> Result<Self, ConnectError> {
        let seed = seeds
            .first()
            .ok_or_else(|| ConnectError::lasting("the address has no host"))?;
        #[cfg(not(feature = "tls"))]
        if matches!(seed.addr(), ConnectionAddr::TcpTls { .. }) {
            return Err(ConnectError::lasting(
                "this address needs the `tls` feature of axum-lock",
            ));
        }
        let mut settings = seed
            .redis_settings()
            .clone()
            .set_protocol(ProtocolVersion::RESP3);
        // Without a password, redis-rs would leave the user out and log in as `default`.
        if settings.username().is_some() && settings.password().is_none() {
            settings = settings.set_password("");
        }
        Ok(Self {
            seed: seed
                .clone()
                .set_tcp_settings(TcpSettings::default().set_nodelay(true)),
            logins: vec![Login {
                settings,
                provider: options.credentials.clone(),
            }],
            #[cfg(feature = "tls")]
            tls: tls::Connector::new(seeds, options)?,
            timeout,
        })
    }

    pub(super) fn database(&self) -> i64 {
        self.seed.redis_settings().db()
    }

    pub(super) fn first_host(&self) -> Endpoint {
        Endpoint::from(self.seed.addr())
    }

    /// Sentinels get their own login if the user gave one. Otherwise they get none, or that of the
    /// data nodes if they ask for one.
    #[cfg(feature = "sentinel")]
    pub(super) fn for_sentinels(&self, options: &Options) -> Self {
        let anonymous = RedisConnectionInfo::default().set_protocol(ProtocolVersion::RESP3);
        let logins = match &options.sentinel_login {
            Some((user, password)) => {
                let settings = anonymous
                    .set_username(user.as_deref().unwrap_or("default"))
                    .set_password(password);
                vec![Login {
                    settings,
                    provider: None,
                }]
            }
            None => {
                let mut logins = vec![Login {
                    settings: anonymous,
                    provider: None,
                }];
                // A sentinel has no databases.
                logins.extend(self.logins.iter().map(|login| Login {
                    settings: login.settings.clone().set_db(0),
                    provider: login.provider.clone(),
                }));
                logins
            }
        };
        Self {
            logins,
            ..self.clone()
        }
    }

    /// `on_push` runs on the connection's task, so it must be brief.
    pub(super) async fn open(
        &self,
        endpoint: &Endpoint,
        on_push: impl Fn(PushInfo) + Send + Sync + 'static,
    ) -> Result<Connection, ConnectError> {
        let config = self.config().set_push_sender(move |push| {
            on_push(push);
            Ok::<(), Infallible>(())
        });
        let mut refusal = ConnectError::lasting("there is no login to try");
        for login in &self.logins {
            let config = match &login.provider {
                Some(provider) => config
                    .clone()
                    .set_credentials_provider(provider.login().await?),
                None => config.clone(),
            };
            match self.dial(endpoint, &login.settings, config).await {
                Ok(connection) => return Ok(connection),
                Err(error) if errors::is_bad_login(&error) => {
                    if let Some(provider) = &login.provider {
                        provider.expire();
                    }
                    refusal = errors::explain(endpoint, &error);
                }
                Err(error) if errors::is_refusal_of_hello(&error) => {
                    return Err(errors::no_resp3(endpoint));
                }
                Err(error) => return Err(errors::explain(endpoint, &error)),
            }
        }
        Err(refusal)
    }

    /// Whether a server answers in RESP2 and not in RESP3. Some proxies close the connection when
    /// they are asked for RESP3, which by itself looks like any other broken link.
    pub(super) async fn speaks_only_resp2(&self, endpoint: &Endpoint) -> bool {
        let settings = self
            .seed
            .redis_settings()
            .clone()
            .set_protocol(ProtocolVersion::RESP2);
        let answers = async {
            let mut connection = self
                .dial(endpoint, &settings.set_skip_set_lib_name(), self.config())
                .await?;
            connection.send(redis::pipe().cmd("PING").clone()).await
        };
        // RESP3 is tried last, in case the server has only just come up.
        answers.await.is_ok() && self.open(endpoint, drop).await.is_err()
    }

    fn config(&self) -> AsyncConnectionConfig {
        AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(Some(self.timeout))
    }

    async fn dial(
        &self,
        endpoint: &Endpoint,
        settings: &RedisConnectionInfo,
        config: AsyncConnectionConfig,
    ) -> RedisResult<Connection> {
        let connect = async {
            #[cfg(feature = "tls")]
            if let Some(tls) = &self.tls {
                let stream = tls.connect(endpoint).await?;
                let (redis, driver) =
                    MultiplexedConnection::new_with_config(settings, stream, config).await?;
                return Ok(Connection {
                    redis,
                    _driver: Some(Arc::new(Task::spawn(driver))),
                });
            }
            let mut info = self.seed.clone().set_redis_settings(settings.clone());
            if let ConnectionAddr::Tcp(..) = info.addr() {
                info = info.set_addr(ConnectionAddr::Tcp(
                    endpoint.host.to_string(),
                    endpoint.port,
                ));
            }
            Ok(Connection {
                redis: from_pool(info, config).await?,
                _driver: None,
            })
        };
        timeout(self.timeout, connect)
            .await
            .map_err(std::io::Error::from)?
    }
}

/// Returns the result of the first attempt to end. While one hangs, others are started beside it, so
/// that a server which comes back, or an address which moves, is reached without a whole time-out.
pub(super) async fn eagerly<F: Future>(attempt: impl Fn() -> F) -> F::Output {
    let mut attempts = FuturesUnordered::new();
    loop {
        attempts.push(attempt());
        if let Ok(Some(result)) = timeout(OVERLAP_AFTER, attempts.next()).await {
            return result;
        }
    }
}

/// deadpool-redis opens the connection, which is then taken out of its pool for good. One connection
/// carries any number of commands at once, and a checkout for each would cost a round trip.
async fn from_pool(
    info: ConnectionInfo,
    config: AsyncConnectionConfig,
) -> RedisResult<MultiplexedConnection> {
    let unusable = |detail: String| RedisError::from((ErrorKind::Client, "no pool", detail));
    let pool = Pool::builder(Manager::new_with_config(info, config)?)
        .max_size(1)
        .build()
        .map_err(|error| unusable(error.to_string()))?;
    match pool.get().await {
        Ok(connection) => Ok(deadpool_redis::Connection::take(connection)),
        Err(PoolError::Backend(error)) => Err(error),
        Err(error) => Err(unusable(error.to_string())),
    }
}
