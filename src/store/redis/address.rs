//! Addresses: which deployment, and which hosts.

use std::fmt;

use deadpool_redis::redis::{ConnectionInfo, IntoConnectionInfo};

use crate::error::ConnectError;

/// Where Redis is: a URL, or an existing `deadpool_redis::Config`.
///
/// | Deployment | URL |
/// |---|---|
/// | one server, with or without replicas | `redis://host:port/db`, `unix:///path?db=0` |
/// | Sentinel | `redis+sentinel://h1:p,h2:p/service/db` |
/// | Cluster | `redis+cluster://h1:p,h2:p` |
/// | whichever listed node is master | `redis+replicated://h1:p,h2:p/db` |
/// | a majority of independent masters | `redis+quorum://h1:p,h2:p,h3:p/db` |
///
/// Put `user:password@` before the first host to authenticate, and write `rediss` for `redis` to use TLS.
/// Sentinel, Cluster and TLS need the features `sentinel`, `cluster` and `tls`. The
/// [guide to deployments](crate::guide::deployments) has the details.
#[derive(Clone)]
pub struct Address(Source);

#[derive(Clone)]
enum Source {
    Url(String),
    Config(Box<deadpool_redis::Config>),
}

#[derive(Debug, PartialEq)]
pub(super) enum Deployment {
    Single,
    Replicated,
    Quorum,
    #[cfg(feature = "sentinel")]
    Sentinel {
        service: String,
    },
    #[cfg(feature = "cluster")]
    Cluster,
}

type Parsed = (Deployment, Vec<ConnectionInfo>);

impl Address {
    #[cfg(feature = "serde")]
    pub(crate) fn check(&self) -> Result<(), ConnectError> {
        self.clone().parse().map(drop)
    }

    pub(super) fn parse(self) -> Result<Parsed, ConnectError> {
        let config = match self.0 {
            Source::Url(url) => return parse_url(&url),
            Source::Config(config) => config,
        };
        match (config.url, config.connection) {
            (Some(_), Some(_)) => Err(malformed("the Config has both a url and a connection")),
            (Some(url), None) => parse_url(&url),
            (None, connection) => Ok((
                Deployment::Single,
                vec![connection.unwrap_or_default().into()],
            )),
        }
    }
}

/// No error quotes the address: a stray character in a password can move it into any other part.
fn malformed(problem: impl fmt::Display) -> ConnectError {
    ConnectError::lasting(format_args!("malformed Redis address: {problem}"))
}

fn missing(feature: &str) -> ConnectError {
    ConnectError::lasting(format_args!(
        "this address needs the `{feature}` feature of axum-lock"
    ))
}

fn parse_url(url: &str) -> Result<Parsed, ConnectError> {
    let url = url.trim().trim_matches(['"', '\'']);
    if url.is_empty() {
        return Err(malformed("it is empty"));
    }
    let (scheme, rest) = url
        .split_once("://")
        .ok_or_else(|| malformed("it has no scheme, such as redis://"))?;
    let scheme = scheme.to_ascii_lowercase();
    let (transport, deployment) = scheme.split_once('+').unwrap_or((&scheme, ""));
    match (transport, deployment) {
        ("unix", "") | ("redis" | "valkey", "unix") => {
            return Ok((Deployment::Single, vec![node(url)?]));
        }
        ("rediss" | "valkeys", _) if !cfg!(feature = "tls") => return Err(missing("tls")),
        ("redis" | "valkey" | "rediss" | "valkeys", _) => {}
        _ => return Err(malformed("the scheme is not redis, rediss or unix")),
    }

    let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    if path.contains('@') {
        return Err(malformed(
            "a `/`, `?` or `#` in a password must be percent-encoded",
        ));
    }
    // An option that was ignored could be one that asks for TLS.
    let options = path
        .split('#')
        .next()
        .and_then(|path| path.split_once('?'))
        .unwrap_or_default()
        .1;
    if options
        .split('&')
        .any(|option| !option.is_empty() && !option.starts_with("protocol="))
    {
        return Err(malformed(
            "it takes no options after `?`: use rediss:// for TLS, and :password@ to log in",
        ));
    }
    let (login, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
    let hosts: Vec<_> = hosts
        .split(',')
        .map(str::trim)
        .filter(|host| !host.is_empty())
        .collect();
    let (deployment, default_port, path) = match deployment {
        "" if hosts.len() > 1 => {
            return Err(malformed(
                "several hosts need redis+sentinel, +cluster, +replicated or +quorum",
            ));
        }
        "" => (Deployment::Single, 6379, path),
        "replicated" => (Deployment::Replicated, 6379, path),
        "quorum" if hosts.len() < 3 => {
            return Err(malformed("a quorum needs at least three hosts"));
        }
        "quorum" => (Deployment::Quorum, 6379, path),
        #[cfg(feature = "sentinel")]
        "sentinel" => {
            let (service, path) = service(path)?;
            (Deployment::Sentinel { service }, 26379, path)
        }
        #[cfg(feature = "cluster")]
        "cluster" => (Deployment::Cluster, 6379, path),
        other if ["sentinel", "cluster"].contains(&other) => return Err(missing(other)),
        _ => {
            return Err(malformed(
                "after `+` comes sentinel, cluster, replicated or quorum",
            ));
        }
    };

    let mut seeds: Vec<ConnectionInfo> = Vec::new();
    for host in hosts {
        let has_port = host.rsplit(']').next().is_some_and(|end| end.contains(':'));
        let port = if has_port {
            String::new()
        } else {
            format!(":{default_port}")
        };
        let seed = node(&format!(
            "{transport}://{login}{}{port}{path}",
            host.to_ascii_lowercase()
        ))?;
        if seeds.iter().any(|earlier| earlier.addr() == seed.addr()) {
            return Err(malformed("a host is listed twice"));
        }
        #[cfg(feature = "cluster")]
        if deployment == Deployment::Cluster && seed.redis_settings().db() != 0 {
            return Err(malformed("a cluster has only database 0"));
        }
        seeds.push(seed);
    }
    if seeds.is_empty() {
        Err(malformed("it has no host"))
    } else {
        Ok((deployment, seeds))
    }
}

fn node(url: &str) -> Result<ConnectionInfo, ConnectError> {
    url.into_connection_info().map_err(|error| {
        // redis-rs puts the offending text in an error's detail, after the description.
        let text = error.to_string();
        let description = text.split(" - ").next().unwrap_or_default();
        malformed(format_args!(
            "{description} (check the host, the port and the database number)"
        ))
    })
}

/// Splits `/<service>` from the front of a path.
#[cfg(feature = "sentinel")]
fn service(path: &str) -> Result<(String, &str), ConnectError> {
    let path = path.strip_prefix('/').unwrap_or_default();
    let (service, rest) = path.split_at(path.find(['/', '?', '#']).unwrap_or(path.len()));
    if service.is_empty() {
        return Err(malformed(
            "the service's name must follow the sentinels, as in /mymaster",
        ));
    }
    Ok((
        percent_encoding::percent_decode_str(service)
            .decode_utf8_lossy()
            .into_owned(),
        rest,
    ))
}

impl From<&str> for Address {
    fn from(url: &str) -> Self {
        url.to_owned().into()
    }
}

impl From<&String> for Address {
    fn from(url: &String) -> Self {
        url.clone().into()
    }
}

impl From<String> for Address {
    fn from(url: String) -> Self {
        Self(Source::Url(url))
    }
}

impl From<deadpool_redis::Config> for Address {
    fn from(config: deadpool_redis::Config) -> Self {
        Self(Source::Config(Box::new(config)))
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Address").finish_non_exhaustive()
    }
}

/// Whatever surrounds a password, no error shows it.
#[cfg(any(test, fuzzing))]
pub(crate) fn check(before: &str, after: &str) {
    const SECRET: &str = "hunter2secret";
    match parse_url(&format!("{before}{SECRET}{after}")) {
        Ok((_, seeds)) => assert!(!seeds.is_empty()),
        Err(error) => assert!(!error.to_string().contains(SECRET), "{error}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hosts(url: &str) -> Vec<String> {
        parse_url(url)
            .unwrap()
            .1
            .iter()
            .map(|seed| seed.addr().to_string())
            .collect()
    }

    #[test]
    fn case_spacing_and_quotes_do_not_matter() {
        let clean = hosts("redis+replicated://a:1,[::1]:6379");
        assert_eq!(clean, ["a:1", "::1:6379"]);
        assert_eq!(hosts(" \"Redis+Replicated://A:1, [::1],\"\n"), clean);
    }

    #[test]
    fn every_host_gets_the_login_and_database() {
        let (_, seeds) = parse_url("redis+quorum://app:p%40,s@s@a,b,c/3").unwrap();
        assert_eq!(seeds.len(), 3);
        for settings in seeds.iter().map(ConnectionInfo::redis_settings) {
            assert_eq!(
                (settings.username(), settings.password(), settings.db()),
                (Some("app"), Some("p@,s@s"), 3)
            );
        }
    }

    #[test]
    fn an_address_that_needs_a_feature_names_it() {
        let cases = [
            ("rediss://a", "`tls`", cfg!(feature = "tls")),
            (
                "redis+sentinel://a/service",
                "`sentinel`",
                cfg!(feature = "sentinel"),
            ),
            ("redis+cluster://a", "`cluster`", cfg!(feature = "cluster")),
        ];
        for (url, feature, enabled) in cases {
            assert_eq!(
                parse_url(url)
                    .err()
                    .map(|error| error.to_string().contains(feature)),
                (!enabled).then_some(true)
            );
        }
    }
}
