//! The certificate that is served: a mounted one, or the webhook's own. Both change without a restart.

mod issued;
mod rotation;

use std::path::PathBuf;
use std::time::Duration;

use aliquot_cluster::service::Complaint;
use anyhow::{Context, Result, bail, ensure};
use axum_server::tls_rustls::RustlsConfig;

use crate::cluster::Cluster;

#[derive(clap::Args)]
#[group(id = "certificate")]
pub struct Options {
    /// The certificate chain, in PEM [default: make one, and keep it in the Secret]
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// How long the webhook's own certificates last. A new one is made after a third of that
    #[arg(long, value_name = "TIME", default_value = "365d", value_parser = humantime::parse_duration)]
    certificate_lifetime: Duration,
}

/// A certificate chain and its key, in PEM.
#[derive(Clone, Debug, PartialEq)]
struct Pair {
    chain: Vec<u8>,
    key: Vec<u8>,
}

enum Source {
    Mounted { chain: PathBuf, key: PathBuf },
    Issued(Box<issued::Issuer>),
}

impl Source {
    async fn present(&self) -> Result<Pair> {
        let read =
            |path: &PathBuf| std::fs::read(path).with_context(|| format!("cannot read {}", path.display()));
        match self {
            Self::Mounted { chain, key } => Ok(Pair { chain: read(chain)?, key: read(key)? }),
            Self::Issued(issuer) => issuer.reconcile().await.context("cannot keep the webhook's certificate"),
        }
    }

    fn unusable(&self) -> String {
        match self {
            Self::Mounted { chain, key } => {
                format!("cannot use the certificate {} with the key {}", chain.display(), key.display())
            }
            Self::Issued(_) => "cannot use the certificate in the Secret".into(),
        }
    }
}

/// Returns once there is a certificate to serve. One that cannot be used later leaves the last in place.
pub async fn keep_fresh(options: Options, cluster: Option<&Cluster>) -> Result<RustlsConfig> {
    let lifetime = options.certificate_lifetime;
    ensure!(lifetime >= Duration::from_secs(10), "--certificate-lifetime is at least 10s");
    let (source, pause) = match (options.tls_cert.zip(options.tls_key), cluster) {
        (Some((chain, key)), _) => (Source::Mounted { chain, key }, Duration::from_secs(1)),
        (None, Some(cluster)) => (
            Source::Issued(issued::Issuer::new(cluster, lifetime).into()),
            (lifetime / 50).min(Duration::from_secs(5)),
        ),
        (None, None) => bail!("give --tls-cert and --tls-key, or --namespace to have a certificate made"),
    };

    let mut complaint = Complaint::default();
    let mut served = loop {
        match (source.present().await, &source) {
            (outcome, Source::Mounted { .. }) => break outcome.with_context(|| source.unusable())?,
            // The chart's other objects may not be there yet.
            (outcome, Source::Issued(_)) => match complaint.about(outcome) {
                Some(pair) => break pair,
                None => tokio::time::sleep(Duration::from_millis(500)).await,
            },
        }
    };
    let tls = RustlsConfig::from_pem(served.chain.clone(), served.key.clone()).await;
    let tls = tls.with_context(|| source.unusable())?;

    let in_use = tls.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(pause).await;
            complaint.about(
                async {
                    let present = source.present().await?;
                    if present != served {
                        let reloaded =
                            in_use.reload_from_pem(present.chain.clone(), present.key.clone()).await;
                        reloaded.with_context(|| source.unusable())?;
                        log::info!("serving a new certificate");
                        served = present;
                    }
                    Ok(())
                }
                .await,
            );
        }
    });
    Ok(tls)
}
