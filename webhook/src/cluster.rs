//! The webhook's connection to the API server, and its caches of nodes and namespaces.
//!
//! `server` reads the caches for each review, so a review seldom waits for a call. The controllers use the
//! same connection. The caches watch only metadata, which is all that admission needs of either kind.

use std::sync::Arc;

use aliquot_cluster::{ObjectCache, api};
use anyhow::Result;
use k8s_openapi::api::core::v1::{Namespace, Node};
use kube::api::PartialObjectMeta;
use kube::runtime::watcher;
use kube::{Api, Client};

use crate::parse::{CardNode, NamespaceSettings};
use crate::refusal::Refusal;

/// Holds the flags that say where the webhook is installed.
#[derive(clap::Args)]
#[group(id = "cluster")]
pub struct Options {
    /// The namespace that the webhook runs in. Without it, the API server is never called
    #[arg(long, value_name = "NAME")]
    namespace: Option<String>,
    /// The name of the webhook's Service, Secret, Lease and configurations. One configuration adds zz-
    #[arg(long, default_value = "aliquot-webhook")]
    name: String,
}

/// Holds the client and the caches.
pub struct Cluster {
    pub client: Client,
    /// The webhook's Service, Secret and Lease are in this namespace.
    pub own_namespace: String,
    /// The webhook's Service, Secret and Lease have this name.
    pub own_name: String,
    /// Only nodes that have cards are cached.
    pub nodes: ObjectCache<CardNode>,
    namespaces: ObjectCache<NamespaceSettings>,
}

impl Cluster {
    /// Connects, and waits until the caches are filled. Returns `None` if `--namespace` was not given.
    pub async fn connect(options: Options) -> Result<Option<Self>> {
        let Some(own_namespace) = options.namespace else { return Ok(None) };
        let client = api::connect().await?;
        let nodes = Api::<PartialObjectMeta<Node>>::all(client.clone());
        let nodes = ObjectCache::watch(nodes, watcher::Config::default(), |node| {
            CardNode::from_metadata(&node.metadata)
        });
        let namespaces = Api::<PartialObjectMeta<Namespace>>::all(client.clone());
        let namespaces = ObjectCache::watch(namespaces, watcher::Config::default(), |namespace| {
            Some(NamespaceSettings::from_metadata(&namespace.metadata))
        });
        let (nodes, namespaces) = (nodes.filled().await, namespaces.filled().await);
        Ok(Some(Self { client, own_namespace, own_name: options.name, nodes, namespaces }))
    }

    /// Returns a namespace's settings. A namespace that is too new to be in the cache is fetched, so that its
    /// settings also apply to its first pod.
    pub async fn namespace(&self, name: &str) -> Result<Arc<NamespaceSettings>, Refusal> {
        if let Some(cached) = self.namespaces.get(None, name) {
            return Ok(cached);
        }
        let fetched = Api::<Namespace>::all(self.client.clone()).get_opt(name).await.map_err(|error| {
            Refusal::Unavailable { step: "read the namespace", cause: api::explain(&error) }
        })?;
        let metadata = fetched.map(|namespace| namespace.metadata).unwrap_or_default();
        Ok(Arc::new(NamespaceSettings::from_metadata(&metadata)))
    }
}
