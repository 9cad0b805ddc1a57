//! The URL that a sender calls. Behind a proxy, the request does not show it.

use axum::BoxError;
use axum::extract::MatchedPath;
use http::Uri;

use super::delivery::Delivery;
use super::secret::{SecretError, cleaned};

#[derive(Clone)]
pub(super) struct PublicUrl {
    /// As it was given.
    pub(super) text: String,
    uri: Uri,
}

impl PublicUrl {
    pub(super) fn parse(url: &str) -> Result<Self, SecretError> {
        let text = cleaned(url).to_owned();
        let uri: Uri = text.parse().map_err(|_| SecretError::NotAUrl)?;
        let has_host = uri.host().is_some_and(|host| !host.is_empty());
        if !has_host || !matches!(uri.scheme_str(), Some("http" | "https")) {
            return Err(SecretError::NotAUrl);
        }
        Ok(Self { text, uri })
    }

    /// The URL that was called to make this request.
    pub(super) fn called(&self, request: &Uri) -> String {
        let authority = self.uri.authority().map(|authority| authority.as_str());
        self.join(authority.unwrap_or_default(), request)
    }

    /// The same with no user name or password: once without a port, and once with one.
    pub(super) fn without_and_with_port(&self, request: &Uri) -> [String; 2] {
        let host = self.uri.host().unwrap_or_default();
        let usual_port = match self.uri.scheme_str() {
            Some("http") => 80,
            _ => 443,
        };
        let port = self.uri.port_u16().unwrap_or(usual_port);
        [host, &format!("{host}:{port}")].map(|authority| self.join(authority, request))
    }

    /// The path and the query that were called. The query is the request's whenever it has one, so
    /// a signature over them covers the query that the handler reads. Square alone may sign
    /// [`text`](Self::text) instead, which leaves the request's query unsigned.
    pub(super) fn path_and_query(&self, request: &Uri) -> String {
        let path = match self.uri.path() {
            "/" => request.path(),
            path => path,
        };
        match request.query().or(self.uri.query()) {
            Some(query) => format!("{path}?{query}"),
            None => path.to_owned(),
        }
    }

    /// Checks the request's path after a signature over the URL that was called has matched. A URL
    /// with no path takes the request's, so that signature has covered it already.
    pub(super) fn check_called_path(&self, delivery: &Delivery<'_>) -> Result<(), BoxError> {
        match self.uri.path() {
            "/" => Ok(()),
            _ => self.check_own_path(delivery),
        }
    }

    /// Checks that the request's path is this URL's, but for a prefix that a proxy adds or strips.
    /// Each path has its own records, so a delivery would run once on every path that accepts it.
    pub(super) fn check_own_path(&self, delivery: &Delivery<'_>) -> Result<(), BoxError> {
        // Both paths start with a slash, so one can end with the other only at a segment boundary.
        let (public, request) = (self.uri.path(), delivery.uri().path());
        if request == "/" || (request.starts_with('/') && public.ends_with(request)) {
            return Ok(());
        }
        let Some(added) = request.strip_suffix(public) else {
            return Err(
                "the request's path is not the public URL's; one must end with the other".into(),
            );
        };
        // A proxy's prefix is fixed, whereas a parameter would match any number of prefixes.
        let route = delivery.parts.extensions.get::<MatchedPath>();
        let segments = route.map_or("", MatchedPath::as_str).split('/');
        if segments
            .zip(added.split('/'))
            .any(|(segment, _)| segment.contains('{'))
        {
            return Err(
                "the request's path has a route parameter before the public URL's path".into(),
            );
        }
        Ok(())
    }

    fn join(&self, authority: &str, request: &Uri) -> String {
        let scheme = self.uri.scheme_str().unwrap_or_default();
        format!("{scheme}://{authority}{}", self.path_and_query(request))
    }
}
