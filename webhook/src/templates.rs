//! Makes the ResourceClaimTemplates that pods need, and removes those that none has needed for a while.
//!
//! A template is stamped when a pod is admitted for it, unless the stamp is fresh. It is removed only with
//! an old stamp, so never between a pod's admission and its creation.

use std::time::Duration;

use aliquot_cluster::json::string;
use aliquot_cluster::names::{DRIVER, TEMPLATE_LABEL};
use aliquot_cluster::service::{Complaint, unix_time};
use aliquot_cluster::{Cache, api};
use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::{DeviceClass, ResourceClaimTemplate};
use kube::Client;
use kube::api::{DeleteParams, ListParams, Preconditions};
use kube::runtime::watcher::Config;
use serde_json::{Value, json};

use crate::refusal::Refusal;

const MANAGER: (&str, &str) = ("app.kubernetes.io/managed-by", "aliquot-webhook");
const LAST_NEEDED: &str = "booking.aliquot.dev/last-needed";

#[derive(Clone)]
pub struct Templates {
    client: Client,
    kept_for: Duration,
    present: Cache<Stamp>,
    /// The device class owns every template, so that they go when the chart does.
    classes: Cache<String>,
}

#[derive(Clone, PartialEq)]
struct Stamp {
    last_needed: Duration,
    version: String,
}

impl Stamp {
    /// A time in the future was not written by the webhook, and counts as long ago.
    fn age(&self) -> Duration {
        (unix_time() + Duration::from_secs(1)).checked_sub(self.last_needed).unwrap_or(Duration::MAX)
    }
}

impl Templates {
    pub async fn follow(client: &Client, kept_for: Duration) -> Result<Self> {
        let classes = api::of::<DeviceClass>(client, None);
        classes.list(&ListParams::default().fields(&format!("metadata.name={DRIVER}"))).await.context(
            "cannot read device classes; dra mode needs resource.k8s.io/v1, which came with Kubernetes 1.34",
        )?;
        let ours = Config::default().labels(&format!("{}={}", MANAGER.0, MANAGER.1));
        let present = Cache::follow_metadata::<ResourceClaimTemplate>(client, ours, |template| {
            let seconds = string(&template["metadata"]["annotations"][LAST_NEEDED]).parse().unwrap_or(0);
            let version = string(&template["metadata"]["resourceVersion"]).to_owned();
            Some(Stamp { last_needed: Duration::from_secs(seconds), version })
        });
        let ours = Config::default().fields(&format!("metadata.name={DRIVER}"));
        let classes = Cache::follow_metadata::<DeviceClass>(client, ours, |class| {
            Some(string(&class["metadata"]["uid"]).to_owned())
        });
        let (present, classes) = (present.filled().await, classes.filled().await);
        let templates = Self { client: client.clone(), kept_for, present, classes };
        tokio::spawn(templates.clone().keep_tidy());
        Ok(templates)
    }

    /// Makes sure that the template is there, and will be for a while. A dry run changes nothing.
    pub async fn provide(&self, namespace: &str, template: &Value, is_dry_run: bool) -> Result<(), Refusal> {
        let key = (namespace.to_owned(), string(&template["metadata"]["name"]).to_owned());
        if is_dry_run || self.present.read().get(&key).is_some_and(|stamp| stamp.age() < self.kept_for / 2) {
            return Ok(());
        }
        let owner = |uid| json!({ "apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "name": DRIVER, "uid": uid });
        let mut template = template.clone();
        template["metadata"] = json!({
            "name": key.1,
            "labels": { MANAGER.0: MANAGER.1 },
            "annotations": { LAST_NEEDED: unix_time().as_secs().to_string() },
            "ownerReferences": Vec::from_iter(self.classes.read().values().map(owner)),
        });
        let templates = api::of::<ResourceClaimTemplate>(&self.client, Some(namespace));
        api::apply(&templates, &template, false).await.map(drop).map_err(|error| Refusal::Unavailable {
            step: "make the template for the pod's claim",
            cause: api::explain(&error),
        })
    }

    async fn keep_tidy(self) {
        let mut complaint = Complaint::default();
        loop {
            tokio::time::sleep(self.kept_for / 2).await;
            complaint.about(self.tidy().await.context("cannot remove unused templates"));
        }
    }

    async fn tidy(&self) -> Result<()> {
        let is_old = |(_, stamp): &(&_, &Stamp)| stamp.age() > self.kept_for;
        let old =
            Vec::from_iter(self.present.read().iter().filter(is_old).map(|(k, v)| (k.clone(), v.clone())));
        for ((namespace, name), Stamp { version, .. }) in old {
            let users = ListParams::default().labels(&format!("{TEMPLATE_LABEL}={name}")).limit(1);
            if !api::of::<Pod>(&self.client, Some(&namespace)).list(&users).await?.items.is_empty() {
                continue;
            }
            let unchanged = Preconditions { resource_version: Some(version), uid: None };
            let templates = api::of::<ResourceClaimTemplate>(&self.client, Some(&namespace));
            match templates.delete(&name, &DeleteParams::default().preconditions(unchanged)).await {
                // It has just been stamped, or the other replica was first.
                Err(error) if matches!(api::status_of(&error), Some(404 | 409)) => {}
                outcome => outcome.map(|_| log::info!("removed the unused template {namespace}/{name}"))?,
            }
        }
        Ok(())
    }
}
