//! Makes the webhook's own self-signed certificates, and tells the API server to trust them.
//!
//! All replicas keep the certificates in one Secret, as `FROM-UNTIL.crt` and `FROM-UNTIL.key`, where both
//! times are in Unix seconds. If two replicas write at once, the API server refuses the second, which then
//! reads the first one's certificate. No leader is needed.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Duration;

use aliquot_cluster::api;
use aliquot_cluster::service::unix_time;
use anyhow::{Context, Result};
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration, WebhookClientConfig,
};
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Api, Patch, PatchParams};
use serde::de::DeserializeOwned;
use serde_json::json;
use time::OffsetDateTime;

use super::pair::PemPair;
use super::rotation::{self, Validity};
use crate::cluster::Cluster;

/// A certificate is valid from this many seconds before it was made, in case an API server's clock is behind.
const BACKDATING_SECONDS: u64 = 3600;

/// Holds the objects in the cluster that the issuer reads and writes.
pub struct Issuer {
    /// The Secret and the webhook configurations have this name.
    name: String,
    /// Each certificate is for this DNS name, which is that of the webhook's Service.
    host: String,
    lifetime: Duration,
    secrets: Api<Secret>,
    mutating: Api<MutatingWebhookConfiguration>,
    validating: Api<ValidatingWebhookConfiguration>,
}

impl Issuer {
    pub fn new(cluster: &Cluster, lifetime: Duration) -> Self {
        let Cluster { client, own_name, own_namespace, .. } = cluster;
        Self {
            name: own_name.clone(),
            host: format!("{own_name}.{own_namespace}.svc"),
            lifetime,
            secrets: Api::namespaced(client.clone(), own_namespace),
            mutating: Api::all(client.clone()),
            validating: Api::all(client.clone()),
        }
    }

    /// Makes a certificate if one is due, makes the API server trust every valid one, and returns the one to
    /// serve.
    pub async fn reconcile(&self) -> Result<PemPair> {
        let now = unix_time().as_secs();
        let mut pairs = loop {
            match self.renew(now).await {
                // Another replica changed the Secret first, so it is read again.
                Err(error) if error.downcast_ref().and_then(api::status_of) == Some(409) => {}
                outcome => break outcome?,
            }
        };
        self.publish(&ByteString(pairs.values().flat_map(|pair| pair.chain.clone()).collect())).await?;
        let chosen = rotation::to_serve(&Vec::from_iter(pairs.keys().copied()), now);
        chosen.and_then(|validity| pairs.remove(&validity)).context("the Secret holds no certificate")
    }

    /// Returns the Secret's valid certificates. If a new one is due, it adds that and deletes the expired
    /// ones.
    async fn renew(&self, now: u64) -> Result<BTreeMap<Validity, PemPair>> {
        let secret = self.secrets.get(&self.name).await?;
        let (expired, mut valid): (BTreeMap<_, _>, _) =
            stored_in(&secret).into_iter().partition(|(validity, _)| validity.has_expired(now));
        if !rotation::needs_another(&Vec::from_iter(valid.keys().copied()), now) {
            return Ok(valid);
        }

        let validity = Validity { from: now, until: now + self.lifetime.as_secs() };
        let pair = self.sign(validity).context("cannot make a certificate")?;
        // In a merge patch, a null deletes its key.
        let mut data: BTreeMap<_, _> =
            expired.into_keys().flat_map(file_names).map(|name| (name, None)).collect();
        let contents = [&pair.chain, &pair.key].map(|pem| Some(ByteString(pem.clone())));
        data.extend(file_names(validity).into_iter().zip(contents));
        let patch =
            json!({ "metadata": { "resourceVersion": secret.metadata.resource_version }, "data": data });
        self.secrets.patch(&self.name, &patch_params(), &Patch::Merge(patch)).await?;
        log::info!("made a certificate for {}", self.host);
        valid.insert(validity, pair);
        Ok(valid)
    }

    fn sign(&self, validity: Validity) -> Result<PemPair> {
        let mut params = rcgen::CertificateParams::new([self.host.clone()])?;
        params
            .distinguished_name
            .push(rcgen::DnType::CommonName, format!("aliquot-webhook {}", validity.from));
        params.not_before =
            OffsetDateTime::from_unix_timestamp(validity.from.saturating_sub(BACKDATING_SECONDS) as i64)?;
        params.not_after = OffsetDateTime::from_unix_timestamp(validity.until as i64)?;
        params.extended_key_usages = vec![rcgen::ExtendedKeyUsagePurpose::ServerAuth];
        let key = rcgen::KeyPair::generate()?;
        Ok(PemPair { chain: params.self_signed(&key)?.pem().into(), key: key.serialize_pem().into() })
    }

    /// Puts the bundle of trusted certificates into the chart's three webhook configurations.
    async fn publish(&self, bundle: &ByteString) -> kube::Result<()> {
        for name in [self.name.clone(), format!("zz-{}", self.name)] {
            let webhooks = self.mutating.get(&name).await?.webhooks.into_iter().flatten();
            let clients = webhooks.map(|webhook| (webhook.name, webhook.client_config)).collect();
            set_ca_bundle(&self.mutating, &name, clients, bundle).await?;
        }
        let webhooks = self.validating.get(&self.name).await?.webhooks.into_iter().flatten();
        let clients = webhooks.map(|webhook| (webhook.name, webhook.client_config)).collect();
        set_ca_bundle(&self.validating, &self.name, clients, bundle).await
    }
}

/// Patches each webhook of one configuration that does not have this bundle yet.
async fn set_ca_bundle<K: Clone + DeserializeOwned + Debug + kube::Resource>(
    configurations: &Api<K>,
    name: &str,
    webhooks: Vec<(String, WebhookClientConfig)>,
    bundle: &ByteString,
) -> kube::Result<()> {
    let patches: Vec<_> = webhooks
        .into_iter()
        .filter(|(_, client)| client.ca_bundle.as_ref() != Some(bundle))
        .map(|(webhook, _)| json!({ "name": webhook, "clientConfig": { "caBundle": bundle } }))
        .collect();
    if !patches.is_empty() {
        configurations
            .patch(name, &patch_params(), &Patch::Strategic(json!({ "webhooks": patches })))
            .await?;
    }
    Ok(())
}

fn patch_params() -> PatchParams {
    PatchParams { field_manager: Some("aliquot-webhook".into()), ..PatchParams::default() }
}

/// Returns the Secret's keys for a certificate and for its private key.
fn file_names(validity: Validity) -> [String; 2] {
    ["crt", "key"].map(|extension| format!("{}-{}.{extension}", validity.from, validity.until))
}

/// Returns the certificates in the Secret. Entries with other names are ignored.
fn stored_in(secret: &Secret) -> BTreeMap<Validity, PemPair> {
    let Some(data) = &secret.data else { return BTreeMap::new() };
    let read = |name: &String| {
        let (from, until) = name.strip_suffix(".crt")?.split_once('-')?;
        let validity = Validity { from: from.parse().ok()?, until: until.parse().ok()? };
        let [chain, key] = file_names(validity).map(|name| data.get(&name).map(|bytes| bytes.0.clone()));
        Some((validity, PemPair { chain: chain?, key: key? }))
    };
    data.keys().filter_map(read).collect()
}
