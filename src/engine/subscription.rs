//! Hearing of releases. A name has one subscription in a process, and each waiter that asks the
//! store has an inbox on it. A signal wakes only the waiters that it may let in.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};

use uuid::Uuid;

use crate::name::LockName;
use crate::platform::Mutex;
use crate::store::{Holder, Listener, Offer, Signal, Store};

/// A subscription to one name. Dropping it unsubscribes.
pub(super) struct Subscription {
    store: Store,
    name: LockName,
    inboxes: Arc<Inboxes>,
}

struct Inboxes {
    client: Uuid,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    exclusive: BTreeMap<Holder, Mail>,
    readers: BTreeMap<Holder, Mail>,
    is_listening: bool,
    is_closed: bool,
    /// How many releases have been heard.
    releases: u64,
}

#[derive(Default)]
struct Mail {
    /// The number of the waiter's place in the line, once it is known.
    place: Option<u64>,
    news: Option<News>,
    waker: Option<Waker>,
}

#[derive(Clone, Copy)]
pub(super) enum News {
    AskAgain,
    Offered(Offer),
}

impl Mail {
    fn deliver(&mut self, news: News) {
        if !matches!(self.news, Some(News::Offered(_))) {
            self.news = Some(news);
        }
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

impl State {
    fn lane(&mut self, is_exclusive: bool) -> &mut BTreeMap<Holder, Mail> {
        if is_exclusive {
            &mut self.exclusive
        } else {
            &mut self.readers
        }
    }

    fn is_deaf(&self) -> bool {
        !self.is_listening || self.is_closed
    }

    fn wake_all(&mut self) {
        for mail in self.exclusive.values_mut().chain(self.readers.values_mut()) {
            mail.deliver(News::AskAgain);
        }
    }

    fn wake_readers(&mut self, below: u64) {
        for mail in self.readers.values_mut() {
            if mail.place.is_none_or(|place| place < below) {
                mail.deliver(News::AskAgain);
            }
        }
    }
}

impl Listener for Inboxes {
    fn client(&self) -> Option<Uuid> {
        Some(self.client)
    }

    fn hear(&self, signal: Signal) {
        let mut state = self.state.lock();
        match signal {
            Signal::Listening => {
                state.is_listening = true;
                state.wake_all();
            }
            Signal::Closed => {
                state.is_closed = true;
                state.wake_all();
            }
            Signal::Released => {
                state.releases += 1;
                // One is enough: whoever finds the lock free passes it to the head of the line.
                if let Some(first) = state.exclusive.values_mut().next() {
                    first.deliver(News::AskAgain);
                }
                state.wake_readers(u64::MAX);
            }
            Signal::Offered(offer) => {
                if let Some(heir) = state.exclusive.get_mut(&offer.holder) {
                    heir.deliver(News::Offered(offer));
                }
            }
            Signal::ReadersMayEnter { below } => state.wake_readers(below),
        }
    }
}

impl Subscription {
    pub(super) fn new(store: &Store, name: &LockName, client: Uuid) -> Self {
        let inboxes = Arc::new(Inboxes {
            client,
            state: Mutex::default(),
        });
        store.backend().watch(name, inboxes.clone());
        Self {
            store: store.clone(),
            name: name.clone(),
            inboxes,
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.inboxes.state.lock().is_closed
    }

    pub(super) fn releases(&self) -> u64 {
        self.inboxes.state.lock().releases
    }

    /// A new inbox says to ask again, since its waiter may have missed a signal.
    pub(super) fn inbox(&self, holder: Holder, is_exclusive: bool) -> Inbox {
        let mut state = self.inboxes.state.lock();
        let news = state.is_listening.then_some(News::AskAgain);
        state.lane(is_exclusive).insert(
            holder,
            Mail {
                news,
                ..Mail::default()
            },
        );
        Inbox {
            inboxes: self.inboxes.clone(),
            holder,
            is_exclusive,
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.store.backend().unwatch(&self.name);
    }
}

/// One waiter's share of a [`Subscription`].
pub(super) struct Inbox {
    inboxes: Arc<Inboxes>,
    holder: Holder,
    is_exclusive: bool,
}

impl Inbox {
    fn with_mail<T>(&self, action: impl FnOnce(&mut Mail) -> T) -> T {
        let mut state = self.inboxes.state.lock();
        action(
            state
                .lane(self.is_exclusive)
                .entry(self.holder)
                .or_default(),
        )
    }

    /// Comes before each attempt, which covers whatever has been heard so far.
    pub(super) fn clear(&self) {
        self.with_mail(|mail| mail.news = None);
    }

    pub(super) fn set_place(&self, place: Option<u64>) {
        self.with_mail(|mail| mail.place = place);
    }

    pub(super) fn is_closed(&self) -> bool {
        self.inboxes.state.lock().is_closed
    }

    pub(super) fn releases(&self) -> u64 {
        self.inboxes.state.lock().releases
    }

    /// Whether no signal can reach the process, and this is the first of its waiters.
    pub(super) fn is_first_and_deaf(&self) -> bool {
        let mut state = self.inboxes.state.lock();
        state.is_deaf() && state.lane(self.is_exclusive).keys().next() == Some(&self.holder)
    }

    pub(super) async fn news(&self) -> News {
        poll_fn(|cx| {
            self.with_mail(|mail| match mail.news.take() {
                Some(news) => Poll::Ready(news),
                None => {
                    mail.waker = Some(cx.waker().clone());
                    Poll::Pending
                }
            })
        })
        .await
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        let mut state = self.inboxes.state.lock();
        let is_deaf = state.is_deaf();
        let lane = state.lane(self.is_exclusive);
        lane.remove(&self.holder);
        // The next may have gone to sleep for a long time, when it was not yet the first.
        if is_deaf && let Some(next) = lane.values_mut().next() {
            next.deliver(News::AskAgain);
        }
    }
}
