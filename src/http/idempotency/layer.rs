//! `IdempotencyLayer` and its settings.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use axum::response::IntoResponse;
use http::request::Parts;
use http::{Method, response};
use tower::Layer;

use super::policy::Policy;
use super::replay::{RecordState, replay};
use super::service::{Config, IdempotencyService};
use crate::api::Locks;
use crate::config::clamp_duration;
use crate::engine::Label;
use crate::error::Error;
use crate::http::Rejection;
use crate::http::rejection::Hook;
use crate::name::{Space, unquote};
use crate::scope::{self, LayerTerms, Progress};

const DAY: Duration = Duration::from_hours(24);

/// Runs the handler for the first request with a key, stores its response, and gives that response to every
/// later request with the same key. See the guides to [idempotency](crate::guide::idempotency) and
/// [webhooks](crate::guide::webhooks).
///
/// The handler can run again after a crash, a panic, a lost lease or data loss in Redis. To rule that out,
/// write [`Idempotency::id`](crate::Idempotency::id) under a unique constraint, in the same transaction as
/// the work.
///
/// Put this layer outside any [`LockLayer`](crate::LockLayer), so that a replay takes no lock. Handlers
/// inside it can use [`Locked`](crate::Locked).
#[derive(Clone, Debug)]
#[must_use]
pub struct IdempotencyLayer(Arc<Config>);

impl IdempotencyLayer {
    /// Makes a layer for API calls that have an `Idempotency-Key` header. `GET` and the other safe methods
    /// need no key, and always reach the handler.
    ///
    /// `caller` says who is asking, so that one caller can never get another's response. If it returns
    /// `None`, the request gets 400. Take the caller from authentication that runs outside this layer,
    /// because a replay skips the handler and its extractors.
    ///
    /// ```
    /// use axum::{Router, routing::post};
    /// use axum_lock::{IdempotencyLayer, Locks};
    ///
    /// #[derive(Clone)]
    /// struct User(u64);
    ///
    /// # async fn pay() {}
    /// # let locks = Locks::in_memory();
    /// let once = IdempotencyLayer::api(&locks, |parts| Some(parts.extensions.get::<User>()?.0));
    /// let app: Router = Router::new().route("/payments", post(pay).route_layer(once));
    /// ```
    pub fn api<C: Display>(
        locks: &Locks,
        caller: impl Fn(&Parts) -> Option<C> + Send + Sync + 'static,
    ) -> Self {
        let policy = Policy::Api {
            caller: Arc::new(move |parts| caller(parts).map(|caller| caller.to_string())),
        };
        Self::new(locks, policy, Label::fixed("(idempotency)"), DAY)
    }

    /// Makes a layer that verifies a sender's webhook deliveries, and runs the handler once for each event.
    ///
    /// `endpoint` is any name of your choice. It keeps these records apart from those of another service that
    /// gets the same events. A duplicate waits for the first delivery, for up to the maximum hold time, and
    /// runs the handler only if the first did not answer with 2xx. A delivery is still handled if its sender
    /// disconnects.
    ///
    /// This needs the feature `webhooks`, which is on by default.
    ///
    /// ```
    /// use axum::{Router, routing::post};
    /// use axum_lock::{IdempotencyLayer, Locks, webhook::Sender};
    ///
    /// # async fn on_event() {}
    /// # let locks = Locks::in_memory();
    /// let once = IdempotencyLayer::webhook(&locks, "billing", Sender::stripe(["whsec_example"])?);
    /// let app: Router = Router::new().route("/hooks/stripe", post(on_event).route_layer(once));
    /// # Ok::<(), axum_lock::webhook::SecretError>(())
    /// ```
    #[cfg(feature = "webhooks")]
    pub fn webhook(locks: &Locks, endpoint: &str, sender: super::webhook::Sender) -> Self {
        let (keep, body_limit) = (sender.keep, sender.body_limit);
        let policy = Policy::Webhook {
            endpoint: endpoint.to_owned(),
            sender: Box::new(sender),
        };
        let layer = Self::new(locks, policy, Label::new(endpoint), keep);
        layer
            .keep_for(keep)
            .wait(locks.longest_hold())
            .with(|config| config.body_limit = body_limit)
    }

    fn new(locks: &Locks, policy: Policy, label: Label, keep: Duration) -> Self {
        Self(Arc::new(Config {
            locks: locks.clone(),
            policy,
            label,
            terms: LayerTerms::default(),
            wait: Duration::ZERO,
            keep,
            key_optional: false,
            body_limit: None,
            response_limit: 1 << 20,
            hook: None,
            fingerprint: None,
            record_if: None,
        }))
    }

    fn with(mut self, change: impl FnOnce(&mut Config)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }

    /// Sets how long a duplicate waits for the first request before it gets 409. By default, the duplicate of
    /// an API call does not wait. For a webhook, this also limits the wait for locks inside this layer.
    pub fn wait(self, wait: Duration) -> Self {
        self.with(|config| {
            config.wait = clamp_duration(wait);
            config.terms.wait = config.policy.is_webhook().then_some(config.wait);
        })
    }

    /// How long a record is kept. The default is 24 hours for an API, and the sender's for a
    /// webhook: 7 days, or 35 for Adyen.
    pub fn keep_for(self, keep: Duration) -> Self {
        self.with(|config| config.keep = clamp_duration(keep).max(Duration::from_millis(1)))
    }

    /// Lets an API call with no key through, instead of answering 400.
    ///
    /// # Panics
    ///
    /// On a webhook's layer, where every delivery needs its id.
    #[track_caller]
    pub fn key_optional(self) -> Self {
        assert!(
            !self.0.policy.is_webhook(),
            "key_optional is for IdempotencyLayer::api"
        );
        self.with(|config| config.key_optional = true)
    }

    /// The largest request body, for this layer and the handler. The default is axum's
    /// `DefaultBodyLimit` as set outside this layer, but 25 MiB
    /// for GitHub.
    pub fn body_limit(self, bytes: usize) -> Self {
        self.with(|config| config.body_limit = Some(bytes))
    }

    /// The largest response body that is kept for replay. The default is 1 MiB. A larger response
    /// still reaches its client, and its work is still recorded as done.
    pub fn response_limit(self, bytes: usize) -> Self {
        self.with(|config| config.response_limit = bytes)
    }

    /// Decides which requests have the same payload: those for which `of` returns the same bytes. A
    /// key that is used again with another payload gets 422.
    ///
    /// By default the query and the body must have the same values. Use this to leave out a field that
    /// changes with each retry, or to take in a header.
    ///
    /// ```
    /// # let locks = axum_lock::Locks::in_memory();
    /// # let layer = axum_lock::IdempotencyLayer::api(&locks, |_| Some("caller"));
    /// // The query does not count, and the currency's header does.
    /// let layer = layer.fingerprint(|parts, body| {
    ///     let currency = parts.headers.get("x-currency").map_or(&[][..], |value| value.as_bytes());
    ///     [currency, b"\n", body].concat()
    /// });
    /// ```
    pub fn fingerprint<F: Into<Vec<u8>>>(
        self,
        of: impl Fn(&Parts, &[u8]) -> F + Send + Sync + 'static,
    ) -> Self {
        self.with(|config| {
            config.fingerprint = Some(Arc::new(move |parts, body| of(parts, body).into()))
        })
    }

    /// Decides which of the handler's answers are recorded, in place of the rule by status. After one
    /// that is not, a retry runs the handler again.
    ///
    /// A refusal by one of this crate's layers or extractors is never recorded, and neither is a
    /// response with [`DoNotRecord`](crate::DoNotRecord). For a gRPC answer, `rule` sees the matching
    /// HTTP status, such as 503 for `UNAVAILABLE`.
    ///
    /// ```
    /// # let locks = axum_lock::Locks::in_memory();
    /// # let layer = axum_lock::IdempotencyLayer::api(&locks, |_| Some("caller"));
    /// // These handlers roll back before they answer with a server error.
    /// let layer = layer.record_if(|response| !response.status.is_server_error());
    /// ```
    pub fn record_if(
        self,
        rule: impl Fn(&response::Parts) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.with(|config| config.record_if = Some(Arc::new(rule)))
    }

    /// Replaces the response for each [`Rejection`] with your own, as
    /// [`LockLayer::on_rejection`](crate::LockLayer::on_rejection) does.
    pub fn on_rejection<R: IntoResponse>(
        self,
        hook: impl Fn(Rejection) -> R + Send + Sync + 'static,
    ) -> Self {
        self.with(|config| config.hook = Some(Hook::new(hook)))
    }

    /// The id of a request's record, which its handler gets from
    /// [`Idempotency::id`](crate::Idempotency::id). For a webhook, `caller` is the endpoint's name and
    /// `key` is the delivery's id. `path` is the whole path, as the client sent it.
    pub fn record_id(&self, caller: impl Display, method: Method, path: &str, key: &str) -> String {
        let path = path.split_once('?').map_or(path, |(path, _query)| path);
        self.0
            .policy
            .record_id(&caller.to_string(), &method, path, key)
    }

    /// What is stored under a [record's id](Self::record_id). It changes nothing.
    ///
    /// ```
    /// use axum::http::Method;
    /// use axum_lock::{IdempotencyLayer, RecordState};
    ///
    /// # #[tokio::main] async fn main() -> Result<(), axum_lock::Error> {
    /// # let locks = axum_lock::Locks::in_memory();
    /// # let layer = IdempotencyLayer::api(&locks, |_| Some("caller"));
    /// let id = layer.record_id("tenant-7", Method::POST, "/payments", "order-1138");
    /// if let RecordState::Done(response) = layer.look_up(&id).await? {
    ///     println!("it was answered with {}", response.status());
    ///     layer.forget(&id).await?;
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If `id` is not a record's id, or Redis is unavailable.
    pub async fn look_up(&self, id: &str) -> Result<RecordState, Error> {
        Ok(
            match scope::look_up(&self.0.locks.engine, &checked_id(id)?).await? {
                Progress::Nothing => RecordState::Absent,
                Progress::Claimed => RecordState::Running,
                Progress::Recorded(record) => {
                    RecordState::Done(replay(&self.0.policy, record, None).into_response())
                }
            },
        )
    }

    /// Deletes a record, so that the next request with its key runs the handler again. Returns whether
    /// there was one. A request that is still running is left alone.
    ///
    /// # Errors
    ///
    /// If `id` is not a record's id, or Redis is unavailable. On a quorum, every member must answer.
    pub async fn forget(&self, id: &str) -> Result<bool, Error> {
        scope::forget(
            &self.0.locks.engine,
            Space::Request.name_for(&checked_id(id)?),
        )
        .await
    }
}

fn checked_id(id: &str) -> Result<String, Error> {
    match hex::decode(unquote(id)) {
        Ok(hash) if hash.len() == 32 => Ok(hex::encode(hash)),
        _ => Err(Error::Unsupported(
            "a record's id is 64 hexadecimal digits: make it from the key with `record_id`",
        )),
    }
}

impl<S> Layer<S> for IdempotencyLayer {
    type Service = IdempotencyService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        IdempotencyService {
            inner,
            config: self.0.clone(),
        }
    }
}
