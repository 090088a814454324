//! The webhook's own certificates. They are self-signed, and kept in one Secret for all replicas. Of two
//! that write at once the API server lets one win, so none needs to lead.

use std::collections::BTreeMap;
use std::time::Duration;

use aliquot_cluster::api;
use aliquot_cluster::json::{entries, items, string};
use aliquot_cluster::service::unix_time;
use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
};
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Api, DynamicObject, Patch, PatchParams};
use serde_json::{Value, json};
use time::OffsetDateTime;

use super::Pair;
use super::rotation::{self, Term};
use crate::cluster::Cluster;

/// For API servers whose clocks are behind.
const BACKDATING: u64 = 3600;

pub struct Issuer {
    name: String,
    host: String,
    lifetime: Duration,
    secrets: Api<DynamicObject>,
    /// Each with its name.
    configurations: [(Api<DynamicObject>, String); 3],
}

fn as_webhook() -> PatchParams {
    PatchParams { field_manager: Some("aliquot-webhook".into()), ..PatchParams::default() }
}

fn file_name(term: Term, extension: &str) -> String {
    format!("{}-{}.{extension}", term.from, term.until)
}

fn stored_in(secret: &Value) -> BTreeMap<Term, Pair> {
    let decode = |name: &str| BASE64_STANDARD.decode(secret["data"][name].as_str()?).ok();
    let read = |(name, _): (&str, _)| {
        let (from, until) = name.strip_suffix(".crt")?.split_once('-')?;
        let term = Term { from: from.parse().ok()?, until: until.parse().ok()? };
        Some((term, Pair { chain: decode(name)?, key: decode(&file_name(term, "key"))? }))
    };
    entries(&secret["data"]).filter_map(read).collect()
}

impl Issuer {
    pub fn new(cluster: &Cluster, lifetime: Duration) -> Self {
        let Cluster { client, own_name, own_namespace, .. } = cluster;
        Self {
            name: own_name.clone(),
            host: format!("{own_name}.{own_namespace}.svc"),
            lifetime,
            secrets: api::of::<Secret>(client, Some(own_namespace)),
            configurations: [
                (api::of::<MutatingWebhookConfiguration>(client, None), own_name.clone()),
                (api::of::<MutatingWebhookConfiguration>(client, None), format!("zz-{own_name}")),
                (api::of::<ValidatingWebhookConfiguration>(client, None), own_name.clone()),
            ],
        }
    }

    /// Renews what is due, has the API server trust all that there is, and gives the one to serve.
    pub(super) async fn reconcile(&self) -> Result<Pair> {
        let now = unix_time().as_secs();
        let mut pairs = loop {
            match self.renew(now).await {
                Err(error) if error.downcast_ref().and_then(api::status_of) == Some(409) => {}
                outcome => break outcome?,
            }
        };
        let bundle =
            BASE64_STANDARD.encode(Vec::from_iter(pairs.values().flat_map(|pair| pair.chain.clone())));
        for (configurations, name) in &self.configurations {
            let present = api::to_json(configurations.get(name).await?);
            let stale =
                items(&present["webhooks"]).iter().filter(|it| it["clientConfig"]["caBundle"] != bundle);
            let fresh = Vec::from_iter(
                stale.map(|it| json!({ "name": it["name"], "clientConfig": { "caBundle": bundle } })),
            );
            if !fresh.is_empty() {
                configurations
                    .patch(name, &as_webhook(), &Patch::Strategic(json!({ "webhooks": fresh })))
                    .await?;
            }
        }
        let term = rotation::to_serve(&Vec::from_iter(pairs.keys().copied()), now);
        term.and_then(|term| pairs.remove(&term)).context("the Secret holds no certificate")
    }

    async fn renew(&self, now: u64) -> Result<BTreeMap<Term, Pair>> {
        let secret = api::to_json(self.secrets.get(&self.name).await?);
        let (over, mut pairs): (BTreeMap<_, _>, _) =
            stored_in(&secret).into_iter().partition(|it| it.0.is_over(now));
        if !rotation::needs_another(&Vec::from_iter(pairs.keys().copied()), now) {
            return Ok(pairs);
        }
        let term = Term { from: now, until: now + self.lifetime.as_secs() };
        let pair = self.sign(term).context("cannot make a certificate")?;
        let mut data = json!({
            file_name(term, "crt"): BASE64_STANDARD.encode(&pair.chain),
            file_name(term, "key"): BASE64_STANDARD.encode(&pair.key),
        });
        for name in over.keys().flat_map(|&term| ["crt", "key"].map(|it| file_name(term, it))) {
            data[name] = Value::Null;
        }
        let change = json!({ "metadata": { "resourceVersion": string(&secret["metadata"]["resourceVersion"]) }, "data": data });
        self.secrets.patch(&self.name, &as_webhook(), &Patch::Merge(change)).await?;
        log::info!("made a certificate for {}", self.host);
        pairs.insert(term, pair);
        Ok(pairs)
    }

    fn sign(&self, term: Term) -> Result<Pair> {
        let mut certificate = rcgen::CertificateParams::new([self.host.clone()])?;
        certificate
            .distinguished_name
            .push(rcgen::DnType::CommonName, format!("aliquot-webhook {}", term.from));
        certificate.not_before =
            OffsetDateTime::from_unix_timestamp(term.from.saturating_sub(BACKDATING) as i64)?;
        certificate.not_after = OffsetDateTime::from_unix_timestamp(term.until as i64)?;
        certificate.extended_key_usages = vec![rcgen::ExtendedKeyUsagePurpose::ServerAuth];
        let key = rcgen::KeyPair::generate()?;
        Ok(Pair { chain: certificate.self_signed(&key)?.pem().into(), key: key.serialize_pem().into() })
    }
}
