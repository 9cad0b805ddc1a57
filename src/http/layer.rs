//! `LockLayer` and its settings.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use axum::response::IntoResponse;
use http::Method;
use http::request::Parts;
use tower::Layer;

use super::Rejection;
use super::naming::{Naming, Value};
use super::rejection::Hook;
use super::service::{Config, KindChoice, LockService};
use crate::api::Locks;
use crate::config::{LeaseChoice, checked_lease, clamp_duration};
use crate::engine::Label;
use crate::kind::Kind;
use crate::name::LockName;
use crate::scope::LayerTerms;

/// Takes a lock before the inner service runs, and releases it when the response has ended.
///
/// ```
/// use axum::{Router, routing::{post, put}};
/// use axum_lock::{LockLayer, Locks};
///
/// # async fn withdraw() {} async fn save() {}
/// let locks = Locks::in_memory();
/// let app: Router = Router::new()
///     .route("/accounts/{id}/withdraw", post(withdraw).route_layer(LockLayer::new(&locks, "account:{id}")))
///     .route("/cart", put(save).route_layer(LockLayer::new(&locks, "cart:{header.x-cart-id}").no_wait()));
/// ```
///
/// The inner service never runs without the lock: if the lock cannot be taken, the layer answers with a
/// [`Rejection`]. If the lock is lost, the handler is dropped and the answer is 503. If the client
/// disconnects, the handler still runs to its end before the lock is released. The
/// [guide to locks](crate::guide::locks) has the details.
///
/// The layer's service is always ready, and polls the inner service for readiness only once it has the lock.
/// So requests that are waiting do not use up a concurrency limit inside this layer.
#[derive(Clone, Debug)]
#[must_use]
pub struct LockLayer(Arc<Config>);

impl LockLayer {
    /// Names the lock from a template, such as `account:{id}`.
    ///
    /// | Placeholder | Filled with |
    /// |---|---|
    /// | `{id}` | the path parameter, unless you have given a closure to [`value`](Self::value) |
    /// | `{header.x-cart-id}`, `{metadata.x-cart-id}` | the header, or gRPC metadata |
    /// | `{query.id}` | the query parameter |
    /// | `{json.from}`, `{json.items.0.id}` | the string or integer in the JSON body |
    ///
    /// Each value is normalised and escaped as in a [`LockName`]. Write `{{` and `}}` for literal braces.
    ///
    /// # Panics
    ///
    /// If the template is malformed.
    #[track_caller]
    pub fn new(locks: &Locks, template: &str) -> Self {
        Self::named(
            locks,
            Some(Naming::template(template)),
            Label::new(template),
        )
    }

    /// Names the lock from the matched route and its parameters. All methods of one path share the lock.
    pub fn per_route(locks: &Locks) -> Self {
        Self::named(locks, Some(Naming::PerRoute), Label::fixed("(route)"))
    }

    /// Names the lock with a closure. If the closure returns `None`, the request gets 400.
    ///
    /// ```
    /// # let locks = axum_lock::Locks::in_memory();
    /// #[derive(Clone)]
    /// struct Tenant(u64);
    ///
    /// let layer = axum_lock::LockLayer::from_fn(&locks, |parts| {
    ///     Some(("tenant", parts.extensions.get::<Tenant>()?.0))
    /// });
    /// ```
    pub fn from_fn<N: Into<LockName>>(
        locks: &Locks,
        name: impl Fn(&Parts) -> Option<N> + Send + Sync + 'static,
    ) -> Self {
        let naming = Naming::Closure(Arc::new(move |parts| name(parts).map(Into::into)));
        Self::named(locks, Some(naming), Label::fixed("(closure)"))
    }

    /// Makes a layer that takes no lock itself, for handlers that take their own.
    ///
    /// A handler needs some layer in order to use [`Locked`](crate::Locked). Under this one, a handler that
    /// calls [`Locks::lock`] also gets what a layer gives: it waits for at most 10 s, and it is stopped if it
    /// loses the lock. If its client disconnects while it holds the lock, it runs to its end.
    pub fn scope(locks: &Locks) -> Self {
        Self::named(locks, None, Label::fixed("(scope)"))
    }

    fn named(locks: &Locks, naming: Option<Naming>, label: Label) -> Self {
        Self(Arc::new(Config {
            locks: locks.clone(),
            namings: naming.into_iter().collect(),
            values: Vec::new(),
            label,
            kind: KindChoice::Always(Kind::Plain),
            lease: LeaseChoice::Usual,
            methods: None,
            terms: LayerTerms::default(),
            accepts_passes: false,
            hook: None,
        }))
    }

    fn with(mut self, change: impl FnOnce(&mut Config)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }

    #[track_caller]
    fn need_more_than_plain(&self) {
        if let Some(reason) = self.0.locks.plain_only() {
            panic!("{reason}");
        }
    }

    /// Adds another lock to this layer, which takes either all of its locks or none. Unlike stacked layers,
    /// this cannot deadlock with a request that names the same locks in the opposite order.
    ///
    /// # Panics
    ///
    /// If the template is malformed.
    #[track_caller]
    pub fn and(self, template: &str) -> Self {
        let naming = Naming::template(template);
        self.with(|config| config.namings.push(naming))
    }

    /// Fills the placeholder `{name}` in this layer's templates with what a closure finds, such as a
    /// tenant that authentication has put in the extensions. `None` is answered with 400.
    ///
    /// ```
    /// # let locks = axum_lock::Locks::in_memory();
    /// #[derive(Clone)]
    /// struct Tenant(u64);
    ///
    /// let layer = axum_lock::LockLayer::new(&locks, "account:{tenant}:{json.account}")
    ///     .value("tenant", |parts| Some(parts.extensions.get::<Tenant>()?.0));
    /// ```
    ///
    /// # Panics
    ///
    /// If none of the templates given so far has that placeholder.
    #[track_caller]
    pub fn value<V: Display>(
        self,
        name: &str,
        find: impl Fn(&Parts) -> Option<V> + Send + Sync + 'static,
    ) -> Self {
        let name = name.trim_matches(['{', '}', ' ']).to_owned();
        // Otherwise the placeholder that was meant would be filled from the path, which the client chooses.
        assert!(
            self.0
                .namings
                .iter()
                .any(|naming| naming.has_placeholder(&name)),
            "the layer is given a value for {{{name}}}, which none of its templates uses so far"
        );
        let value = Value(name, Arc::new(move |parts| Some(find(parts)?.to_string())));
        self.with(|config| config.values.push(value))
    }

    /// Sets how long a request waits before it gets 409. This one limit covers the layer's lock and all the
    /// locks that are taken inside the layer. The default is 10 s.
    pub fn wait(self, wait: Duration) -> Self {
        self.with(|config| config.terms.wait = Some(clamp_duration(wait)))
    }

    /// Answers 409 at once if someone else holds the lock.
    ///
    /// A response is then sent only after its lock has been released, so a client's next request never finds
    /// the lock of its previous one.
    pub fn no_wait(self) -> Self {
        self.wait(Duration::ZERO)
    }

    /// Takes this layer's lock on a lease that is never renewed. A handler that runs for longer is stopped.
    ///
    /// # Panics
    ///
    /// If it is under 10 ms.
    #[track_caller]
    pub fn fixed_lease(self, lease: Duration) -> Self {
        let lease = LeaseChoice::Fixed(checked_lease(lease));
        self.with(|config| config.lease = lease)
    }

    /// Takes this layer's lock on a lease of this length in place of the [usual one](crate::Builder::lease).
    /// It is renewed for as long as the handler runs, so it only says how long the lock outlives a crash.
    ///
    /// # Panics
    ///
    /// If it is under 10 ms.
    #[track_caller]
    pub fn renewed_lease(self, lease: Duration) -> Self {
        let lease = LeaseChoice::Renewed(checked_lease(lease));
        self.with(|config| config.lease = lease)
    }

    /// Sets the maximum hold time for this layer's lock, and for the locks that are taken inside the layer. A
    /// handler that runs for longer is stopped. The default is 5 minutes.
    pub fn longest_hold(self, longest_hold: Duration) -> Self {
        self.with(|config| config.terms.longest_hold = Some(clamp_duration(longest_hold)))
    }

    /// Locks only for these methods. `GET` includes `HEAD`, which runs the same handler.
    pub fn methods(self, methods: impl IntoIterator<Item = Method>) -> Self {
        let mut methods: Vec<_> = methods.into_iter().collect();
        if methods.contains(&Method::GET) {
            methods.push(Method::HEAD);
        }
        self.with(|config| config.methods = Some(methods))
    }

    /// Takes a fair, read or write lock instead of a [plain](Kind::Plain) one.
    ///
    /// # Panics
    ///
    /// If the deployment does not [support](Locks::supports) it.
    #[track_caller]
    pub fn kind(self, kind: Kind) -> Self {
        if kind != Kind::Plain {
            self.need_more_than_plain();
        }
        self.with(|config| config.kind = KindChoice::Always(kind))
    }

    /// Lets at most `limit` requests with one name run at once, across all replicas. The others wait in
    /// arrival order, and get 429 if their wait runs out. See [`Acquire::permits`](crate::Acquire::permits).
    ///
    /// ```
    /// # let locks = axum_lock::Locks::in_memory();
    /// let layer = axum_lock::LockLayer::new(&locks, "export:{header.x-tenant}").permits(3);
    /// ```
    ///
    /// # Panics
    ///
    /// On a quorum.
    #[track_caller]
    pub fn permits(self, limit: u32) -> Self {
        self.kind(Kind::Permits(limit))
    }

    /// Works as [`permits`](Self::permits) does, with a limit that a closure finds for each request. If the
    /// closure returns `None`, the request gets 400.
    ///
    /// # Panics
    ///
    /// On a quorum.
    #[track_caller]
    pub fn permits_from(
        self,
        limit: impl Fn(&Parts) -> Option<u32> + Send + Sync + 'static,
    ) -> Self {
        self.kind_by_request(move |parts| limit(parts).map(Kind::Permits))
    }

    #[track_caller]
    fn kind_by_request(
        self,
        kind: impl Fn(&Parts) -> Option<Kind> + Send + Sync + 'static,
    ) -> Self {
        self.need_more_than_plain();
        self.with(|config| config.kind = KindChoice::ByRequest(Arc::new(kind)))
    }

    /// Takes a read lock for `GET`, `HEAD` and `OPTIONS`, and a write lock for other methods.
    ///
    /// # Panics
    ///
    /// On a quorum.
    #[track_caller]
    pub fn read_write(self) -> Self {
        self.kind_by_request(|parts| match parts.method {
            Method::GET | Method::HEAD | Method::OPTIONS => Some(Kind::Read),
            _ => Some(Kind::Write),
        })
    }

    /// Lets a request that carries a [`Pass`](crate::Pass) re-enter its caller's lock, in this layer and
    /// inside it. Without this, the header is ignored.
    ///
    /// # Panics
    ///
    /// On a quorum.
    #[track_caller]
    pub fn accept_passes(self) -> Self {
        self.need_more_than_plain();
        self.with(|config| config.accepts_passes = true)
    }

    /// Lets the handler go on when the request loses one of its locks, instead of dropping it. Another holder
    /// may then be running too, so watch [`Guard::lost`](crate::Guard::lost).
    pub fn continue_if_lost(self) -> Self {
        self.with(|config| config.terms.carry_on = true)
    }

    /// Replaces the response for each [`Rejection`] with your own. The hook also covers the layers,
    /// extractors and handlers inside this layer, unless a layer there has its own hook.
    ///
    /// ```
    /// # let locks = axum_lock::Locks::in_memory();
    /// let layer = axum_lock::LockLayer::scope(&locks)
    ///     .on_rejection(|rejection| (rejection.status(), rejection.code()));
    /// ```
    pub fn on_rejection<R: IntoResponse>(
        self,
        hook: impl Fn(Rejection) -> R + Send + Sync + 'static,
    ) -> Self {
        self.with(|config| config.hook = Some(Hook::new(hook)))
    }
}

impl<S> Layer<S> for LockLayer {
    type Service = LockService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        LockService {
            inner,
            config: self.0.clone(),
        }
    }
}
