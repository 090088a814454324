//! What the webhook knows of the cluster, kept in memory so that a review seldom waits for a call.

use std::time::Duration;

use aliquot_cluster::{Cache, Mode, api};
use anyhow::Result;
use k8s_openapi::api::core::v1 as core;
use kube::Client;
use kube::runtime::watcher::Config;

use crate::node::Node;
use crate::refusal::Refusal;
use crate::request::Namespace;
use crate::templates::Templates;

#[derive(clap::Args)]
#[group(id = "cluster")]
pub struct Options {
    /// The namespace that the webhook runs in. Without it, the API server is never called
    #[arg(long, value_name = "NAME")]
    namespace: Option<String>,
    /// The name of its Service, its Secret, its Lease and its webhook configurations, one of which has zz- in front
    #[arg(long, default_value = "aliquot-webhook")]
    name: String,
    /// How long a template for claims is kept after its last pod was created
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = humantime::parse_duration)]
    keep_templates: Duration,
}

pub struct Cluster {
    pub client: Client,
    pub own_namespace: String,
    pub own_name: String,
    pub nodes: Cache<Node>,
    namespaces: Cache<Namespace>,
    /// In dra mode.
    pub templates: Option<Templates>,
}

impl Cluster {
    /// Returns once all is known.
    pub async fn join(options: Options, mode: Mode) -> Result<Option<Self>> {
        let Some(own_namespace) = options.namespace else { return Ok(None) };
        let client = api::connect().await?;
        let nodes =
            Cache::follow_metadata::<core::Node>(&client, Config::default(), |it| Node::from_json(&it));
        let namespaces = Cache::follow_metadata::<core::Namespace>(&client, Config::default(), |it| {
            Some(Namespace::from_json(&it))
        });
        let templates = match mode {
            Mode::Dra => Some(Templates::follow(&client, options.keep_templates).await?),
            Mode::Attach => None,
        };
        let (nodes, namespaces) = (nodes.filled().await, namespaces.filled().await);
        Ok(Some(Self { client, own_namespace, own_name: options.name, nodes, namespaces, templates }))
    }

    /// A namespace that was made a moment ago is asked for, so that its first pod is held to it too.
    pub async fn namespace(&self, name: &str) -> Result<Namespace, Refusal> {
        if let Some(known) = self.namespaces.read().get(&(String::new(), name.to_owned())) {
            return Ok(known.clone());
        }
        let fetched = api::get(&api::of::<core::Namespace>(&self.client, None), name).await;
        let unavailable =
            |error| Refusal::Unavailable { step: "read the namespace", cause: api::explain(&error) };
        Ok(fetched.map_err(unavailable)?.as_ref().map(Namespace::from_json).unwrap_or_default())
    }
}
