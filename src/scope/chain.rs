//! One scope in a chain of them: a layer's part in a request, or one call of `run`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use smallvec::SmallVec;
use tokio::task::futures::TaskLocalFuture;

use super::budget::Budget;
use super::guard::Guard;
use super::holds::Reentry;
use super::owner::Owner;
use crate::engine::{Engine, RequestLabel};
use crate::error::Error;
use crate::kind::Kind;
use crate::name::LockName;
use crate::platform::Mutex;

tokio::task_local! {
    static CURRENT: Arc<Scope>;
}

static NEXT_ID: AtomicU64 = AtomicU64::new(0);

pub(crate) type Guards = SmallVec<Guard, 1>;

/// What a layer sets. The rest is as in the layer around it, or as in the `Locks`.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LayerTerms {
    pub(crate) wait: Option<Duration>,
    pub(crate) longest_hold: Option<Duration>,
    pub(crate) carry_on: bool,
}

/// The layers of one request share one owner for each `Locks`.
pub(crate) struct Scope {
    pub(crate) owner: Owner,
    id: u64,
    is_run: bool,
    parent: Option<Arc<Self>>,
    /// Set for a layer that has a wait of its own, or is the outermost.
    budget: Option<Budget>,
    /// `None` in a job.
    pub(super) longest_hold: Option<Duration>,
    passes: Vec<String>,
    kept: Mutex<Kept>,
    is_stopped: AtomicBool,
    /// Only the outermost scope's is used.
    request: RequestState,
}

#[derive(Default)]
struct Kept {
    guards: Guards,
    /// The names that code inside this scope re-enters. They stay when the guards move on, to a
    /// response's body or to a detached task.
    names: SmallVec<LockName, 1>,
    /// It is a `run` that only reads. Its siblings may be reading beside it, whatever the lease is.
    only_reads: bool,
}

#[derive(Default)]
pub(super) struct RequestState {
    /// How many layers and extractors are waiting for locks, before the handler has started.
    pub(super) acquiring: AtomicU32,
    is_persistent: AtomicBool,
    /// The last layer or extractor that it came to has not let it through.
    is_before_handler: AtomicBool,
    /// While above zero, a lost lock does not stop the request.
    tolerance: AtomicU32,
}

/// Holds a counter up.
pub(crate) struct Raised<'a>(&'a AtomicU32);

impl<'a> Raised<'a> {
    pub(super) fn new(counter: &'a AtomicU32) -> Self {
        counter.fetch_add(1, Relaxed);
        Self(counter)
    }
}

impl Drop for Raised<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Scope {
    fn new(owner: Owner, parent: Option<Arc<Self>>) -> Self {
        Self {
            owner,
            id: NEXT_ID.fetch_add(1, Relaxed),
            is_run: false,
            parent,
            budget: None,
            longest_hold: None,
            passes: Vec::new(),
            kept: Mutex::default(),
            is_stopped: AtomicBool::new(false),
            request: RequestState::default(),
        }
    }

    pub(crate) fn for_layer(
        engine: &Arc<Engine>,
        parent: Option<Arc<Self>>,
        terms: LayerTerms,
        passes: Vec<String>,
        label: impl FnOnce() -> Arc<dyn RequestLabel>,
    ) -> Arc<Self> {
        let settings = &engine.settings;
        let (owner, wait, longest_hold) =
            match parent.as_ref().and_then(|parent| parent.find(engine)) {
                Some(outer) => (outer.owner.clone(), None, outer.longest_hold),
                None => (
                    Owner::for_request(engine.clone(), label()),
                    Some(settings.wait),
                    Some(settings.longest_hold),
                ),
            };
        let scope = Arc::new(Self {
            budget: terms.wait.or(wait).map(Budget::new),
            longest_hold: terms.longest_hold.or(longest_hold),
            passes,
            ..Self::new(owner, parent)
        });
        if terms.carry_on {
            // Never lowered: the whole request carries on, under the layers further out too.
            scope.request_state().tolerance.fetch_add(1, Relaxed);
        }
        scope
    }

    /// A scope inside the current one, in which `guard`'s names are re-entered.
    pub(super) fn for_run(guard: &Guard) -> Arc<Self> {
        let owner = guard.owner();
        let outer = Self::current(owner.engine()).filter(|outer| outer.owner == *owner);
        let scope = Self {
            is_run: true,
            longest_hold: outer.and_then(|outer| outer.longest_hold),
            ..Self::new(owner.clone(), CURRENT.try_with(Arc::clone).ok())
        };
        *scope.kept.lock() = Kept {
            guards: Guards::new(),
            names: guard.names().collect(),
            only_reads: !guard.is_exclusive(),
        };
        Arc::new(scope)
    }

    /// The innermost scope of this engine around the code that is being polled.
    pub(crate) fn current(engine: &Arc<Engine>) -> Option<Arc<Self>> {
        CURRENT.try_with(|scope| scope.find(engine).cloned()).ok()?
    }

    /// The scope in which the code that is being polled asks for `names`. That is the current one,
    /// unless that is another owner's `run` and a scope around it holds one of the names.
    pub(crate) fn current_for(engine: &Arc<Engine>, names: &[LockName]) -> Option<Arc<Self>> {
        let current = Self::current(engine)?;
        let holds_one = |scope: &&Arc<Self>| {
            Arc::ptr_eq(scope.owner.engine(), engine)
                && scope
                    .kept
                    .lock()
                    .names
                    .iter()
                    .any(|name| names.contains(name))
        };
        match current.ancestors().find(holds_one) {
            Some(holder) if holder.owner != current.owner => Some(holder.clone()),
            _ => Some(current.clone()),
        }
    }

    /// The current scope if it is inside this one, as when a middleware calls `run`, or else this one.
    pub(crate) fn innermost(self: Arc<Self>) -> Arc<Self> {
        let run_inside = |current: &Arc<Self>| {
            // Another layer's scope is that of another call with the same extensions.
            let mut outer = current
                .ancestors()
                .skip_while(|scope| scope.is_run && scope.owner == self.owner);
            outer
                .next()
                .is_some_and(|layer| Arc::ptr_eq(layer, &self))
                .then(|| current.clone())
        };
        CURRENT.try_with(run_inside).ok().flatten().unwrap_or(self)
    }

    fn ancestors(self: &Arc<Self>) -> impl Iterator<Item = &Arc<Self>> {
        std::iter::successors(Some(self), |scope| scope.parent.as_ref())
    }

    fn find<'a>(self: &'a Arc<Self>, engine: &Arc<Engine>) -> Option<&'a Arc<Self>> {
        self.ancestors()
            .find(|scope| Arc::ptr_eq(scope.owner.engine(), engine))
    }

    /// Makes this the current scope whenever `future` is polled.
    pub(crate) fn around<F: Future>(self: &Arc<Self>, future: F) -> TaskLocalFuture<Arc<Self>, F> {
        CURRENT.scope(self.clone(), future)
    }

    pub(crate) fn during<T>(self: &Arc<Self>, action: impl FnOnce() -> T) -> T {
        CURRENT.sync_scope(self.clone(), action)
    }

    /// This scope, and then those around it.
    fn chain(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |scope| scope.parent.as_deref())
    }

    fn chain_of_owner(&self) -> impl Iterator<Item = &Self> {
        self.chain().filter(|scope| scope.owner == self.owner)
    }

    pub(super) fn request_state(&self) -> &RequestState {
        &self.chain().last().unwrap_or(self).request
    }

    /// `None` in a job.
    pub(super) fn budget(&self) -> Option<&Budget> {
        self.chain_of_owner()
            .find_map(|scope| scope.budget.as_ref())
    }

    pub(crate) fn never_waits(&self) -> bool {
        self.budget().is_some_and(|budget| budget.total.is_zero())
    }

    pub(super) fn passes(&self) -> &[String] {
        self.chain()
            .map(|scope| &scope.passes[..])
            .find(|passes| !passes.is_empty())
            .unwrap_or_default()
    }

    /// Whether code in this scope runs inside a hold on `name`.
    pub(super) fn encloses(&self, name: &LockName) -> bool {
        self.chain_of_owner()
            .any(|scope| scope.kept.lock().names.contains(name))
    }

    /// How code in this scope that names no owner enters `name`.
    pub(super) fn reentry(&self, name: &LockName, kind: Kind) -> Result<Reentry, Error> {
        for scope in self.chain_of_owner() {
            let kept = scope.kept.lock();
            if !kept.names.contains(name) {
                continue;
            }
            if kept.only_reads && kind.is_exclusive() {
                return Err(Error::Upgrade);
            }
            return Ok(Reentry::Inside(scope.id));
        }
        Ok(Reentry::Never)
    }

    /// Keeps a guard until [`Self::remove_guards`], and lets the code inside re-enter it.
    pub(super) fn keep(&self, guard: Guard) {
        let mut kept = self.kept.lock();
        kept.names.extend(guard.names());
        kept.guards.push(guard);
    }

    /// A clone of the guard that was kept last, here or in a scope around this one.
    pub(crate) fn last_guard(&self) -> Option<Guard> {
        self.chain()
            .find_map(|scope| scope.kept.lock().guards.last().cloned())
    }

    pub(crate) fn remove_guards(&self) -> Guards {
        std::mem::take(&mut self.kept.lock().guards)
    }

    /// From now on the request runs to its end even if its client hangs up while it waits.
    pub(crate) fn persist(&self) {
        self.request_state().is_persistent.store(true, Relaxed);
    }

    pub(super) fn is_persistent(&self) -> bool {
        self.request_state().is_persistent.load(Relaxed)
    }

    /// A layer or an extractor sets this when the request comes to it, and clears it when it lets
    /// the request through. So if it is set when there is an answer, the handler did not give it.
    pub(crate) fn set_before_handler(&self, is_before_handler: bool) {
        self.request_state()
            .is_before_handler
            .store(is_before_handler, Relaxed);
    }

    pub(crate) fn is_before_handler(&self) -> bool {
        self.request_state().is_before_handler.load(Relaxed)
    }

    /// Whether the request must go on now that its client has gone.
    pub(crate) fn outlives_client(&self) -> bool {
        if self.chain().any(|scope| scope.is_stopped.load(Relaxed)) {
            return false;
        }
        self.is_persistent()
            || (self.request_state().acquiring.load(Relaxed) == 0
                && (self.owner.is_holding() || self.owner.has_deputies()))
    }

    /// Keeps a lost lock from stopping the request for a while.
    pub(crate) fn tolerate_loss(&self) -> Raised<'_> {
        Raised::new(&self.request_state().tolerance)
    }

    pub(super) fn is_tolerant(&self) -> bool {
        self.request_state().tolerance.load(Relaxed) > 0
    }

    /// Whether the request must stop because it has lost a lock. Once true, it stays true.
    pub(crate) fn must_stop(&self) -> bool {
        if self.owner.has_lost_any() && !self.is_tolerant() {
            self.is_stopped.store(true, Relaxed);
        }
        self.is_stopped.load(Relaxed)
    }

    pub(crate) async fn stopped(&self) {
        self.owner.wait_for(|| self.must_stop()).await;
    }

    /// Runs the rest of the request as a task that a shutdown waits for. The layers further out
    /// may be about to answer and release, as after a time-out, so the task takes its own share.
    pub(crate) fn detach(&self, rest: impl Future + Send + 'static) {
        let outer = self.chain().skip(1);
        let share: Vec<_> = outer
            .map(|outer| Guard::new(&outer.owner, outer.owner.share_all()))
            .collect();
        self.owner.engine().spawn(async move {
            drop(rest.await);
            drop(share);
        });
    }

    /// Whether no layer further out watches this owner's locks.
    pub(crate) fn is_outermost(&self) -> bool {
        self.chain_of_owner().nth(1).is_none()
    }
}
