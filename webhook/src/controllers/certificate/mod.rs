//! Supplies the certificate that `server` presents, and replaces it without a restart.
//!
//! The certificate comes from files that the operator mounts, for example from cert-manager. Without those,
//! `issuer` makes the webhook's own certificates, on the schedule in `rotation`.

mod issuer;
mod pair;
mod rotation;

use std::path::PathBuf;
use std::time::Duration;

use aliquot_cluster::service::FailureLog;
use anyhow::{Context, Result, bail, ensure};
use axum_server::tls_rustls::RustlsConfig;

use self::issuer::Issuer;
use self::pair::PemPair;
use crate::cluster::Cluster;

/// Holds the flags for the certificate.
#[derive(clap::Args)]
#[group(id = "certificate")]
pub struct Options {
    /// The certificate chain, in PEM [default: make one, and keep it in the Secret]
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// How long the webhook's own certificates last. A new one is made after a third of that time
    #[arg(long, value_name = "TIME", default_value = "365d", value_parser = humantime::parse_duration)]
    certificate_lifetime: Duration,
}

/// Waits until there is a certificate to serve, and starts the task that keeps the returned config up to
/// date.
pub async fn start(options: Options, cluster: Option<&Cluster>) -> Result<RustlsConfig> {
    let lifetime = options.certificate_lifetime;
    ensure!(lifetime >= Duration::from_secs(10), "--certificate-lifetime must be at least 10s");
    let (source, period) = match (options.tls_cert.zip(options.tls_key), cluster) {
        (Some((chain, key)), _) => (Source::Mounted { chain, key }, Duration::from_secs(1)),
        (None, Some(cluster)) => {
            let issuer = Box::new(Issuer::new(cluster, lifetime));
            (Source::Issued(issuer), (lifetime / 50).min(Duration::from_secs(5)))
        }
        (None, None) => bail!("give --tls-cert and --tls-key, or --namespace to have a certificate made"),
    };

    let mut failures = FailureLog::default();
    let mut served = source.first(&mut failures).await?;
    let tls = RustlsConfig::from_pem(served.chain.clone(), served.key.clone()).await;
    let tls = tls.with_context(|| source.unusable_message())?;

    let shared = tls.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(period).await;
            failures.report(source.reload(&shared, &mut served).await);
        }
    });
    Ok(tls)
}

/// Says where certificates come from.
enum Source {
    Mounted { chain: PathBuf, key: PathBuf },
    Issued(Box<Issuer>),
}

impl Source {
    /// Returns the certificate that should be served now.
    async fn current(&self) -> Result<PemPair> {
        let read =
            |path: &PathBuf| std::fs::read(path).with_context(|| format!("cannot read {}", path.display()));
        match self {
            Self::Mounted { chain, key } => Ok(PemPair { chain: read(chain)?, key: read(key)? }),
            Self::Issued(issuer) => {
                issuer.reconcile().await.context("cannot renew the webhook's certificate")
            }
        }
    }

    /// Returns the first certificate. A missing file is an error. The issuer is retried until it succeeds,
    /// because Helm may not have created the Secret and the webhook configurations yet.
    async fn first(&self, failures: &mut FailureLog) -> Result<PemPair> {
        if let Self::Mounted { .. } = self {
            return self.current().await.with_context(|| self.unusable_message());
        }
        loop {
            match failures.report(self.current().await) {
                Some(pair) => return Ok(pair),
                None => tokio::time::sleep(Duration::from_millis(500)).await,
            }
        }
    }

    /// Serves the current certificate if it differs from `served`. After an error the old one stays in use.
    async fn reload(&self, tls: &RustlsConfig, served: &mut PemPair) -> Result<()> {
        let current = self.current().await?;
        if current != *served {
            let reloaded = tls.reload_from_pem(current.chain.clone(), current.key.clone()).await;
            reloaded.with_context(|| self.unusable_message())?;
            log::info!("serving a new certificate");
            *served = current;
        }
        Ok(())
    }

    fn unusable_message(&self) -> String {
        match self {
            Self::Mounted { chain, key } => {
                format!("cannot use the certificate {} with the key {}", chain.display(), key.display())
            }
            Self::Issued(_) => "cannot use the certificate in the Secret".into(),
        }
    }
}
