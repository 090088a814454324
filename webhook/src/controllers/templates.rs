//! Stores the ResourceClaimTemplates that pods need in dra mode, and deletes those that are no longer used.
//!
//! `server` calls [`Templates::ensure`] before it admits a pod, which keeps a timestamp on the template
//! fresh. Only a template with an old timestamp is deleted, so none disappears between a pod's admission and
//! its creation.

use std::time::Duration;

use aliquot_cluster::names::{DRIVER, TEMPLATE_LABEL};
use aliquot_cluster::objects::annotation;
use aliquot_cluster::service::{FailureLog, unix_time};
use aliquot_cluster::{ObjectCache, api};
use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::{DeviceClass, ResourceClaimTemplate};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{DeleteParams, ListParams, ObjectMeta, PartialObjectMeta, Preconditions};
use kube::runtime::watcher;
use kube::{Api, Client, Resource, ResourceExt};

use crate::refusal::Refusal;

/// This label, with the value [`MANAGER`], is on every template that the webhook stores.
const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
const MANAGER: &str = "aliquot-webhook";
/// This annotation says when a pod last needed the template, in Unix seconds.
const LAST_NEEDED: &str = "booking.aliquot.dev/last-needed";

/// Holds the flag for templates.
#[derive(clap::Args)]
#[group(id = "templates")]
pub struct Options {
    /// How long a template for claims is kept after its last pod was created
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = humantime::parse_duration)]
    keep_templates: Duration,
}

/// Keeps track of the webhook's templates in all namespaces.
#[derive(Clone)]
pub struct Templates {
    client: Client,
    retention: Duration,
    stored: ObjectCache<StoredTemplate>,
    /// aliquot's device class owns every template, so uninstalling the chart deletes the templates too.
    owner: ObjectCache<OwnerReference>,
}

/// Holds what the controller needs to know of a template in the cluster.
#[derive(PartialEq)]
struct StoredTemplate {
    namespace: String,
    name: String,
    resource_version: Option<String>,
    /// This time is counted from the Unix epoch.
    last_needed: Duration,
}

impl StoredTemplate {
    fn from_metadata(metadata: ObjectMeta) -> Self {
        let seconds = annotation(&metadata, LAST_NEEDED).and_then(|text| text.parse().ok()).unwrap_or(0);
        Self {
            namespace: metadata.namespace.unwrap_or_default(),
            name: metadata.name.unwrap_or_default(),
            resource_version: metadata.resource_version,
            last_needed: Duration::from_secs(seconds),
        }
    }

    /// Returns how long ago a pod last needed the template. A timestamp that is over a second in the future
    /// cannot be the webhook's, so it counts as very old.
    fn unused_for(&self) -> Duration {
        (unix_time() + Duration::from_secs(1)).checked_sub(self.last_needed).unwrap_or(Duration::MAX)
    }
}

impl Templates {
    /// Fills the caches, and starts the task that deletes unused templates.
    pub async fn start(client: &Client, options: Options) -> Result<Self> {
        let classes = Api::<PartialObjectMeta<DeviceClass>>::all(client.clone());
        let our_class = format!("metadata.name={DRIVER}");
        // A watch would retry for ever on a cluster that is too old, so one list checks the version first.
        classes.list(&ListParams::default().fields(&our_class)).await.context(
            "cannot read device classes; dra mode needs resource.k8s.io/v1, which came with Kubernetes 1.34",
        )?;
        let owner = ObjectCache::watch(classes, watcher::Config::default().fields(&our_class), |class| {
            class.owner_ref(&())
        });

        let all_templates = Api::<PartialObjectMeta<ResourceClaimTemplate>>::all(client.clone());
        let ours = watcher::Config::default().labels(&format!("{MANAGED_BY}={MANAGER}"));
        let stored = ObjectCache::watch(all_templates, ours, |template| {
            Some(StoredTemplate::from_metadata(template.metadata))
        });

        let (stored, owner) = (stored.filled().await, owner.filled().await);
        let templates = Self { client: client.clone(), retention: options.keep_templates, stored, owner };
        tokio::spawn(templates.clone().keep_deleting_unused());
        Ok(templates)
    }

    /// Makes sure that the template exists in the namespace, and will for at least half of the retention
    /// time.
    pub async fn ensure(&self, namespace: &str, mut template: ResourceClaimTemplate) -> Result<(), Refusal> {
        let stored = self.stored.get(Some(namespace), &template.name_any());
        if stored.is_some_and(|stored| stored.unused_for() < self.retention / 2) {
            return Ok(());
        }
        template.labels_mut().insert(MANAGED_BY.into(), MANAGER.into());
        template.annotations_mut().insert(LAST_NEEDED.into(), unix_time().as_secs().to_string());
        template.owner_references_mut().extend(self.owner.get(None, DRIVER).as_deref().cloned());
        match api::server_side_apply(&self.api(namespace), &template, false).await {
            Ok(_) => Ok(()),
            Err(error) => Err(Refusal::Unavailable {
                step: "make the template for the pod's claim",
                cause: api::explain(&error),
            }),
        }
    }

    async fn keep_deleting_unused(self) {
        let mut failures = FailureLog::default();
        loop {
            tokio::time::sleep(self.retention / 2).await;
            failures.report(self.delete_unused().await.context("cannot remove unused templates"));
        }
    }

    /// Deletes each template that no pod has needed for the retention time, and that no existing pod names.
    async fn delete_unused(&self) -> kube::Result<()> {
        for template in self.stored.all().iter().filter(|template| template.unused_for() > self.retention) {
            let StoredTemplate { namespace, name, resource_version, .. } = &**template;
            let pods = Api::<Pod>::namespaced(self.client.clone(), namespace);
            let users = ListParams::default().labels(&format!("{TEMPLATE_LABEL}={name}")).limit(1);
            if !pods.list_metadata(&users).await?.items.is_empty() {
                continue;
            }
            let unchanged = Preconditions { resource_version: resource_version.clone(), uid: None };
            match self.api(namespace).delete(name, &DeleteParams::default().preconditions(unchanged)).await {
                Ok(_) => log::info!("removed the unused template {namespace}/{name}"),
                // Another replica deleted it first, or a new pod has just renewed its timestamp.
                Err(error) if matches!(api::status_of(&error), Some(404 | 409)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn api(&self, namespace: &str) -> Api<ResourceClaimTemplate> {
        Api::namespaced(self.client.clone(), namespace)
    }
}
