//! Stores the ResourceClaimTemplates that pods need in dra mode, and deletes those that are no longer used.
//!
//! `server` calls [`Templates::ensure`] before it admits a pod, which rewrites the template unless this replica did so
//! lately. A replica deletes only a template that it has seen stay unchanged for the retention time, so none disappears
//! between a pod's admission and its creation. Each measures that with its own monotonic clock.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aliquot_cluster::names::{DRIVER, TEMPLATE_LABEL};
use aliquot_cluster::service::{FailureLog, unix_time};
use aliquot_cluster::{Key, ObjectCache, api};
use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::{DeviceClass, ResourceClaimTemplate};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{DeleteParams, ListParams, ObjectMeta, PartialObjectMeta, Preconditions};
use kube::runtime::watcher;
use kube::{Api, Client, Resource, ResourceExt};
use parking_lot::Mutex;

use crate::refusal::Refusal;

/// This label, with the value [`MANAGER`], is on every template that the webhook stores.
const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
const MANAGER: &str = "aliquot-webhook";
/// This annotation says when a pod last needed the template, in Unix seconds. Writing it gives the template a new
/// resource version. Only a webhook of release 0.1 reads the time.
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
    /// This says when this replica last began to write each template.
    written: Arc<Mutex<HashMap<Key, Instant>>>,
    /// aliquot's device class owns every template, so uninstalling the chart deletes the templates too.
    owner: ObjectCache<OwnerReference>,
}

/// Holds what the controller needs to know of a template in the cluster.
#[derive(PartialEq, Eq, Hash)]
struct StoredTemplate {
    namespace: String,
    name: String,
    resource_version: Option<String>,
}

impl StoredTemplate {
    fn from_metadata(metadata: ObjectMeta) -> Self {
        Self {
            namespace: metadata.namespace.unwrap_or_default(),
            name: metadata.name.unwrap_or_default(),
            resource_version: metadata.resource_version,
        }
    }
}

/// Remembers when this replica first saw the present version of each template.
#[derive(Default)]
struct Ages(HashMap<Arc<StoredTemplate>, Instant>);

impl Ages {
    /// Takes the templates that exist now, and returns those that have not changed for `retention`.
    fn unchanged(
        &mut self,
        stored: &[Arc<StoredTemplate>],
        now: Instant,
        retention: Duration,
    ) -> Vec<Arc<StoredTemplate>> {
        let first_seen =
            |template: &Arc<StoredTemplate>| (template.clone(), self.0.get(template).copied().unwrap_or(now));
        self.0 = stored.iter().map(first_seen).collect();
        stored.iter().filter(|template| now - self.0[*template] >= retention).cloned().collect()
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
        let templates = Self {
            client: client.clone(),
            retention: options.keep_templates,
            stored,
            written: Arc::default(),
            owner,
        };
        tokio::spawn(templates.clone().keep_deleting_unused());
        Ok(templates)
    }

    /// Makes sure that the template exists in the namespace, and will for at least half of the retention
    /// time.
    pub async fn ensure(&self, namespace: &str, mut template: ResourceClaimTemplate) -> Result<(), Refusal> {
        let (key, began) = ((namespace.to_owned(), template.name_any()), Instant::now());
        let is_fresh = self.written.lock().get(&key).is_some_and(|at| at.elapsed() < self.retention / 2);
        if is_fresh && self.stored.read().contains_key(&key) {
            return Ok(());
        }
        template.labels_mut().insert(MANAGED_BY.into(), MANAGER.into());
        template.annotations_mut().insert(LAST_NEEDED.into(), unix_time().as_secs().to_string());
        template.owner_references_mut().extend(self.owner.get(None, DRIVER).as_deref().cloned());
        api::server_side_apply(&self.api(namespace), &template, false).await.map_err(|error| {
            Refusal::Unavailable {
                step: "make the template for the pod's claim",
                cause: api::explain(&error),
            }
        })?;
        self.written.lock().insert(key, began);
        Ok(())
    }

    async fn keep_deleting_unused(self) {
        let (mut ages, mut failures) = (Ages::default(), FailureLog::default());
        loop {
            tokio::time::sleep(self.retention / 2).await;
            self.written.lock().retain(|_, at| at.elapsed() < self.retention);
            let unchanged = ages.unchanged(&self.stored.all(), Instant::now(), self.retention);
            failures.report(self.delete_unused(&unchanged).await.context("cannot remove unused templates"));
        }
    }

    /// Deletes each of these templates that no existing pod names.
    async fn delete_unused(&self, templates: &[Arc<StoredTemplate>]) -> kube::Result<()> {
        for template in templates {
            let StoredTemplate { namespace, name, resource_version } = &**template;
            let pods = Api::<Pod>::namespaced(self.client.clone(), namespace);
            let users = ListParams::default().labels(&format!("{TEMPLATE_LABEL}={name}")).limit(1);
            if !pods.list_metadata(&users).await?.items.is_empty() {
                continue;
            }
            let unchanged = Preconditions { resource_version: resource_version.clone(), uid: None };
            match self.api(namespace).delete(name, &DeleteParams::default().preconditions(unchanged)).await {
                Ok(_) => log::info!("removed the unused template {namespace}/{name}"),
                // Another replica deleted it first, or a new pod has just had it rewritten.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_is_due_for_deletion_only_once_one_version_has_been_seen_for_the_retention_time() {
        let (start, mut ages) = (Instant::now(), Ages::default());
        let due =
            [(0, "1"), (9, "1"), (10, "1"), (11, "2"), (20, "2"), (21, "2")].map(|(second, version)| {
                let metadata = ObjectMeta { resource_version: Some(version.into()), ..ObjectMeta::default() };
                let stored = [Arc::new(StoredTemplate::from_metadata(metadata))];
                ages.unchanged(&stored, start + Duration::from_secs(second), Duration::from_secs(10)).len()
            });
        assert_eq!((due, ages.0.len()), ([0, 0, 1, 0, 0, 1], 1));
    }
}
