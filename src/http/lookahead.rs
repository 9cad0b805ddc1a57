//! A body that can be read ahead without losing anything.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use axum::body::Body;
use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body as _, Frame, SizeHint};

pub(super) struct Lookahead {
    /// What has been read: in `first` while it is one frame, and in `joined` after that.
    first: Bytes,
    joined: Vec<u8>,
    rest: Rest,
}

enum Rest {
    Unread(Body),
    Ended(Option<HeaderMap>),
    /// With whether the reader has had a chance to flush what came before.
    Broken(axum::Error, bool),
}

impl Lookahead {
    pub(super) fn new(body: Body) -> Self {
        let rest = if body.is_end_stream() {
            Rest::Ended(None)
        } else {
            Rest::Unread(body)
        };
        Self {
            first: Bytes::new(),
            joined: Vec::new(),
            rest,
        }
    }

    pub(super) fn complete(data: Bytes, trailers: Option<HeaderMap>) -> Self {
        Self {
            first: data,
            joined: Vec::new(),
            rest: Rest::Ended(trailers),
        }
    }

    pub(super) fn buffered(&self) -> usize {
        self.first.len() + self.joined.len()
    }

    /// The memory that the buffer takes.
    pub(super) fn footprint(&self) -> usize {
        self.first.len() + self.joined.capacity()
    }

    /// Whether the source has nothing more to do.
    pub(super) fn is_drained(&self) -> bool {
        !matches!(self.rest, Rest::Unread(_))
    }

    /// The data and the trailers, if the body has ended well.
    pub(super) fn whole(&self) -> Option<(&[u8], Option<&HeaderMap>)> {
        let Rest::Ended(trailers) = &self.rest else {
            return None;
        };
        Some((
            if self.joined.is_empty() {
                &self.first
            } else {
                &self.joined
            },
            trailers.as_ref(),
        ))
    }

    /// The data, if the body has ended well.
    pub(super) fn into_data(mut self) -> Option<Bytes> {
        matches!(self.rest, Rest::Ended(_)).then(|| self.take_data())
    }

    fn take_data(&mut self) -> Bytes {
        if self.joined.is_empty() {
            std::mem::take(&mut self.first)
        } else {
            std::mem::take(&mut self.joined).into()
        }
    }

    /// The buffer doubles, but not past the body's length if `most_left` tells that.
    fn append(&mut self, data: &[u8], most_left: Option<u64>) {
        let needed = self.buffered() + data.len();
        if needed > self.joined.capacity() {
            let spare = most_left.map_or(needed, |left| left.min(needed as u64) as usize);
            self.joined
                .reserve_exact(needed + spare - self.joined.len());
        }
        self.joined
            .extend_from_slice(&std::mem::take(&mut self.first));
        self.joined.extend_from_slice(data);
    }

    /// Reads until the body ends, or more than `limit` bytes are buffered.
    pub(super) fn poll_fill(&mut self, cx: &mut Context<'_>, limit: usize) -> Poll<()> {
        // A body that is always ready must not keep the thread.
        for _ in 0..256 {
            let buffered = self.buffered();
            let (Rest::Unread(body), true) = (&mut self.rest, buffered <= limit) else {
                return Poll::Ready(());
            };
            match ready!(Pin::new(&mut *body).poll_frame(cx))
                .map(|frame| frame.map(Frame::into_data))
            {
                Some(Ok(Ok(data))) => {
                    let most_left = body.size_hint().upper();
                    if body.is_end_stream() {
                        self.rest = Rest::Ended(None);
                    }
                    if buffered == 0 {
                        self.first = data;
                    } else {
                        self.append(&data, most_left);
                    }
                }
                Some(Ok(Err(frame))) => self.rest = Rest::Ended(frame.into_trailers().ok()),
                Some(Err(error)) => self.rest = Rest::Broken(error, false),
                None => self.rest = Rest::Ended(None),
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Drops the source and ends the body in an error, after what has been read.
    pub(super) fn cut(&mut self, error: impl Into<axum::BoxError>) {
        self.rest = Rest::Broken(axum::Error::new(error), false);
    }

    /// Drops the source and ends the body with these trailers, after what has been read.
    pub(super) fn end_with(&mut self, trailers: HeaderMap) {
        self.rest = Rest::Ended(Some(trailers));
    }
}

impl http_body::Body for Lookahead {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let this = self.get_mut();
        ready!(this.poll_fill(cx, 0));
        if this.buffered() > 0 {
            return Poll::Ready(Some(Ok(Frame::data(this.take_data()))));
        }
        match std::mem::replace(&mut this.rest, Rest::Ended(None)) {
            Rest::Ended(trailers) => {
                Poll::Ready(trailers.map(|trailers| Ok(Frame::trailers(trailers))))
            }
            Rest::Broken(error, true) => Poll::Ready(Some(Err(error))),
            Rest::Broken(error, false) => {
                this.rest = Rest::Broken(error, true);
                cx.waker().wake_by_ref();
                Poll::Pending
            }
            // Filling leaves either data or an end.
            Rest::Unread(_) => Poll::Ready(None),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.buffered() == 0 && matches!(self.rest, Rest::Ended(None))
    }

    fn size_hint(&self) -> SizeHint {
        let rest = match &self.rest {
            Rest::Unread(body) => body.size_hint(),
            Rest::Ended(None) => SizeHint::with_exact(0),
            // An exact length would leave HTTP/1 no way to send trailers, or to show a break.
            Rest::Ended(Some(_)) | Rest::Broken(..) => SizeHint::new(),
        };
        let (buffered, mut hint) = (self.buffered() as u64, SizeHint::new());
        hint.set_lower(rest.lower().saturating_add(buffered));
        if let Some(upper) = rest.upper() {
            hint.set_upper(upper.saturating_add(buffered));
        }
        hint
    }
}
