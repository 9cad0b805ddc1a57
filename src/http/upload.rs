//! A request's body. It is read before the request queues for a lock, so that a slow client waits
//! without the lock, and so that the server notices a client that has disconnected.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use axum::RequestExt;
use axum::body::Body;
use axum::extract::Request;
use bytes::Bytes;
use http::request::Parts;
use http::{Extensions, Version};
use http_body::{Body as _, Frame, SizeHint};
use parking_lot::Mutex;

use super::Rejection;
use super::grpc::FirstMessage;
use super::lookahead::Lookahead;
use super::media::MediaType;
use super::pace::{LEAST_BYTES, Pace};
use crate::api::Charge;
use crate::scope::Owner;

/// This much is read ahead of any document, even one that is over the extractors' limit.
const MIN_READ_AHEAD: usize = 64 * 1024;
/// An application that allows larger bodies than this must mean to stream them.
const MAX_READ_AHEAD: usize = 32 << 20;

/// One clone is the request's body, and another lets a layer or an extractor read ahead in it.
#[derive(Clone)]
pub(super) struct Upload(Arc<Mutex<State>>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Flow {
    /// The client sends all of it before it looks for an answer, so it can be read ahead.
    Document,
    /// The client may be waiting for an answer before it sends more.
    MaybeDuplex,
    /// The same, and it may pause between its messages.
    Messages,
    /// The same, for as long as it likes once the first message is complete.
    Grpc(FirstMessage),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Timing {
    /// Until a lock is about to be taken, a client may be as slow as it likes.
    NotYet,
    On,
    Over,
}

struct State {
    body: Lookahead,
    owner: Owner,
    flow: Flow,
    charge: Charge,
    timing: Timing,
    pace: Pace,
    has_stalled: bool,
}

impl Flow {
    fn of(parts: &Parts, body: &Body) -> Self {
        if body.size_hint().exact().is_some() {
            return Self::Document;
        }
        match MediaType::of(&parts.headers) {
            MediaType::Grpc => Self::Grpc(FirstMessage::default()),
            MediaType::Messages => Self::Messages,
            MediaType::Other if parts.version >= Version::HTTP_2 => Self::MaybeDuplex,
            _ => Self::Document,
        }
    }
}

impl Upload {
    pub(super) fn new(parts: &Parts, body: Body, owner: Owner, charge: Charge) -> Self {
        Self(Arc::new(Mutex::new(State {
            flow: Flow::of(parts, &body),
            body: Lookahead::new(body),
            owner,
            charge,
            timing: Timing::NotYet,
            pace: Pace::default(),
            has_stalled: false,
        })))
    }

    /// Reads the whole of a document that is within the extractors' limit, and the start of a larger one.
    pub(super) async fn read_ahead(&self, extensions: &Extensions) -> Result<(), Rejection> {
        let (flow, size) = {
            let mut state = self.0.lock();
            state.start_timing();
            (state.flow, state.body.size_hint())
        };
        if flow != Flow::Document {
            return Ok(());
        }
        let mut limit = MIN_READ_AHEAD;
        if size.upper().is_none_or(|most| most > limit as u64) {
            let allowed = extractors_limit(extensions).clamp(MIN_READ_AHEAD, MAX_READ_AHEAD);
            if size.lower() <= allowed as u64 {
                limit = allowed;
            }
        }
        self.check_room(size.lower().min(limit as u64))?;
        poll_fn(|cx| self.0.lock().poll_read_ahead(cx, limit)).await
    }

    /// Reads all of `body`, which is this upload or what a middleware has made of it.
    pub(super) async fn read_whole(&self, body: Body, limit: usize) -> Result<Bytes, Rejection> {
        // Without a limit of the application's, one body could take all the memory.
        let limit = match limit {
            usize::MAX => self.0.lock().charge.budget_limit(),
            limit => limit,
        };
        let declared = body.size_hint().lower();
        if declared > limit as u64 {
            return Err(Rejection::BodyTooLarge);
        }
        self.check_room(declared)?;
        {
            let mut state = self.0.lock();
            state.flow = Flow::Document;
            state.start_timing();
        }
        let mut body = Lookahead::new(body);
        while !body.is_drained() {
            let buffered = body.buffered();
            poll_fn(|cx| body.poll_fill(cx, buffered)).await;
            if body.buffered() > limit {
                return Err(Rejection::BodyTooLarge);
            }
            if !self.0.lock().charge.raise_to(body.footprint()) {
                return Err(Rejection::Overloaded);
            }
        }
        match body.into_data() {
            Some(data) => Ok(data),
            None if self.0.lock().has_stalled => Err(Rejection::BodyStalled),
            None => Err(Rejection::BodyBroken),
        }
    }

    /// Refuses a body before it is read, if its declared length shows that there is no room.
    fn check_room(&self, bytes: u64) -> Result<(), Rejection> {
        let bytes = usize::try_from(bytes).unwrap_or(usize::MAX);
        if self.0.lock().charge.has_room_for(bytes) {
            Ok(())
        } else {
            Err(Rejection::Overloaded)
        }
    }

    /// The response has begun, so a client that sends nothing may just be reading it.
    pub(super) fn stop_timing(&self) {
        self.0.lock().timing = Timing::Over;
    }
}

/// The limit that `DefaultBodyLimit` has set so far. It shows only in a body that it has limited.
pub(super) fn extractors_limit(extensions: &Extensions) -> usize {
    let endless = futures_util::stream::pending::<Result<Bytes, axum::Error>>();
    let mut probe = Request::new(Body::from_stream(endless));
    *probe.extensions_mut() = extensions.clone();
    let limit = probe.into_limited_body().size_hint().upper();
    limit.map_or(usize::MAX, |limit| limit as usize)
}

impl State {
    fn start_timing(&mut self) {
        if self.timing == Timing::NotYet {
            self.timing = Timing::On;
        }
    }

    /// Reads a frame at a time, so that each is charged before the next.
    fn poll_read_ahead(
        &mut self,
        cx: &mut Context<'_>,
        limit: usize,
    ) -> Poll<Result<(), Rejection>> {
        while !self.body.is_drained() && self.body.buffered() <= limit {
            ready!(self.poll_fill(cx, self.body.buffered()));
            if !self.charge.raise_to(self.body.footprint()) {
                return Poll::Ready(Err(Rejection::Overloaded));
            }
        }
        Poll::Ready(if self.has_stalled {
            Err(Rejection::BodyStalled)
        } else {
            Ok(())
        })
    }

    fn poll_fill(&mut self, cx: &mut Context<'_>, limit: usize) -> Poll<()> {
        let before = self.body.buffered();
        let filled = self.body.poll_fill(cx, limit);
        if self.body.is_drained() || self.timing == Timing::Over {
            return filled;
        }
        let is_holding = self.owner.is_holding();
        let costs_others = is_holding || self.charge.is_counted();
        let least = match self.flow {
            Flow::Document | Flow::MaybeDuplex if costs_others => LEAST_BYTES,
            _ => 1,
        };
        self.pace.count(self.body.buffered() - before, least);
        if filled.is_ready() || (self.timing == Timing::NotYet && !is_holding) {
            return filled;
        }
        ready!(self.pace.poll_too_slow(cx));
        self.has_stalled = true;
        self.body.cut(Rejection::BodyStalled);
        Poll::Ready(())
    }
}

impl http_body::Body for Upload {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let mut state = self.0.lock();
        ready!(state.poll_fill(cx, 0));
        let frame = ready!(Pin::new(&mut state.body).poll_frame(cx));
        if let Some(Ok(frame)) = &frame
            && let Some(data) = frame.data_ref()
            && let Flow::Grpc(first) = &mut state.flow
            && first.ends_with(data)
        {
            state.timing = Timing::Over;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.0.lock().body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.lock().body.size_hint()
    }
}
