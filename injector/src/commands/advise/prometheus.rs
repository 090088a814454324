//! Asking a Prometheus server.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use ureq::http::Uri;
use ureq::tls::{RootCerts, TlsConfig};

use crate::output;

const CONNECTING: Duration = Duration::from_secs(10);
/// Prometheus gives up on a query after two minutes.
const ANSWERING: Duration = Duration::from_secs(150);
const LARGEST_ANSWER: u64 = 256 << 20;

pub struct Prometheus {
    agent: ureq::Agent,
    endpoint: String,
    authorization: Option<String>,
    /// The address with no password in it.
    pub shown: String,
}

/// One series at one instant.
#[derive(Deserialize)]
pub struct Sample {
    metric: BTreeMap<String, String>,
    value: (f64, String),
}

#[derive(Deserialize)]
#[serde(tag = "status", rename_all = "lowercase")]
enum Answer {
    Success { data: Data },
    Error { error: String },
}

#[derive(Deserialize)]
struct Data {
    result: Vec<Sample>,
}

impl Sample {
    pub fn label(&self, name: &str) -> String {
        self.metric.get(name).map(|value| output::harmless(value)).unwrap_or_default()
    }

    pub fn value(&self) -> Option<f64> {
        self.value.1.parse().ok().filter(|value: &f64| value.is_finite())
    }
}

/// The server's root, from an address as it is typed or pasted from a browser.
fn root(address: &str) -> String {
    let address = address.trim().split(['?', '#']).next().unwrap_or_default().trim_end_matches('/');
    let (scheme, rest) = address.split_once("://").unwrap_or(("http", address));
    let pages = ["/api/v1/query", "/api/v1", "/graph", "/query"];
    format!(
        "{}://{}",
        scheme.to_lowercase(),
        pages.iter().find_map(|page| rest.strip_suffix(page)).unwrap_or(rest)
    )
}

/// A password may have any character in it, as it is or escaped. So may a pasted page's query.
fn split_credentials(address: &str) -> (String, Option<Vec<u8>>) {
    let address =
        ["/graph?", "/query?"].iter().fold(address, |rest, page| rest.split(page).next().unwrap_or(rest));
    let (scheme, rest) = address.split_once("://").unwrap_or(("http", address));
    match rest.rsplit_once('@') {
        Some((credentials, place)) => {
            (format!("{scheme}://{place}"), Some(percent_decode_str(credentials).collect()))
        }
        None => (address.to_owned(), None),
    }
}

impl Prometheus {
    pub fn at(address: &str, token: Option<String>) -> Result<Self> {
        let (address, credentials) = split_credentials(address.trim());
        let shown = root(&address);
        let basic = credentials.map(|credentials| format!("Basic {}", BASE64_STANDARD.encode(credentials)));
        let authorization = token.map(|token| format!("Bearer {token}")).or(basic);
        let uri = shown.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        let uri = uri.with_context(|| {
            format!("{shown:?} is not an address; write one such as http://localhost:9090")
        })?;

        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but is what the rest of the workspace builds"
        )]
        let crypto = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(crypto);
        // A proxy would not find a port that has been forwarded to this machine.
        let is_local = matches!(uri.host(), Some("localhost" | "127.0.0.1" | "[::1]"));
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .proxy(ureq::Proxy::try_from_env().filter(|_| !is_local))
            .http_status_as_error(false)
            .timeout_connect(Some(CONNECTING))
            .timeout_global(Some(ANSWERING));
        Ok(Self {
            agent: config.build().into(),
            endpoint: format!("{shown}/api/v1/query"),
            authorization,
            shown,
        })
    }

    pub fn query(&self, query: &str) -> Result<Vec<Sample>> {
        let shown = &self.shown;
        let mut request = self.agent.get(&self.endpoint).query("query", query);
        if let Some(authorization) = &self.authorization {
            request = request.header("Authorization", authorization);
        }
        let unreachable = |error| anyhow!("cannot reach Prometheus at {shown}: {error}");
        let mut response = request.call().map_err(unreachable)?;
        let status = response.status();
        ensure!(
            !matches!(status.as_u16(), 401 | 403),
            "{shown} answers {status}; give --token-file, or put USER:PASSWORD@ in the address"
        );
        let body =
            response.body_mut().with_config().limit(LARGEST_ANSWER).read_to_vec().map_err(unreachable)?;
        match serde_json::from_slice(&body) {
            Ok(Answer::Success { data }) => Ok(data.result),
            Ok(Answer::Error { error }) => {
                bail!("Prometheus at {shown} refused a query: {}", output::harmless(&error))
            }
            Err(_) => bail!("{shown} does not answer as Prometheus does: /api/v1/query gave {status}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_read_as_typed_or_pasted() {
        for (typed, meant) in [
            (" prometheus:9090/ ", "http://prometheus:9090"),
            ("HTTPS://example.test/prom/graph?g0.expr=up", "https://example.test/prom"),
            ("http://query", "http://query"),
            ("localhost:9090/api/v1/query", "http://localhost:9090"),
        ] {
            assert_eq!(root(typed), meant);
        }
    }
}
