//! Finds free ports on loopback, and provides the HTTP client for the servers that tests start there.

use std::net::TcpListener;
use std::sync::LazyLock;

/// Returns distinct ports that nothing on loopback is using.
pub fn free_ports<const N: usize>() -> [u16; N] {
    [(); N]
        .map(|()| TcpListener::bind("127.0.0.1:0").unwrap())
        .map(|listener| listener.local_addr().unwrap().port())
}

/// Returns the client for the tests' own servers. It does not verify their self-signed certificates.
pub fn http() -> &'static ureq::Agent {
    static AGENT: LazyLock<ureq::Agent> = LazyLock::new(|| {
        #[expect(deprecated, reason = "the workspace builds no other provider")]
        let crypto = rustls::crypto::ring::default_provider().into();
        let tls = ureq::tls::TlsConfig::builder()
            .unversioned_rustls_crypto_provider(crypto)
            .disable_verification(true)
            .build();
        let config = ureq::Agent::config_builder().tls_config(tls).proxy(None).http_status_as_error(false);
        config.max_idle_connections(64).max_idle_connections_per_host(32).build().into()
    });
    &AGENT
}
