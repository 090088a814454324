//! Makes TLS certificates for the servers that tests start.

use std::process::Command;

use ld_preload_tests::stdout_of;

/// Returns a self-signed certificate and its key, in PEM, for a name such as `DNS:host` or `IP:127.0.0.1`.
pub fn new_certificate(name: &str) -> [String; 2] {
    let flags = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 \
        -nodes -days 1 -keyout - -subj /CN=test -addext";
    let both =
        stdout_of(Command::new("openssl").args(flags.split(' ')).arg(format!("subjectAltName={name}")));
    let (key, certificate) = both.split_at(both.find("-----BEGIN CERTIFICATE").unwrap());
    [certificate.into(), key.into()]
}
