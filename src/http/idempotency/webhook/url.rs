//! The URL that a sender calls. Behind a proxy, the request does not show it.

use http::Uri;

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

    /// The query is the request's whenever it has one, so the handler reads none that is unsigned.
    fn join(&self, authority: &str, request: &Uri) -> String {
        let scheme = self.uri.scheme_str().unwrap_or_default();
        let path = match self.uri.path() {
            "/" => request.path(),
            path => path,
        };
        match request.query().or(self.uri.query()) {
            Some(query) => format!("{scheme}://{authority}{path}?{query}"),
            None => format!("{scheme}://{authority}{path}"),
        }
    }
}
