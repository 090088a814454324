//! Calls to the API server. Objects are plain JSON, so one build serves every version of Kubernetes.

use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Event, Pod};
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, ApiResource, DynamicObject, ListParams, Patch, PatchParams, PostParams};
use kube::{Client, Config, Resource};
use serde_json::{Value, json};

const PAGE: u32 = 200;
/// Watches end after 290 s, and no other call takes so long.
const SILENCE: Duration = Duration::from_secs(295);

/// A client with the pod's service account, or else with the user's kubeconfig.
pub async fn connect() -> Result<Client> {
    let mut config = Config::infer().await.context("cannot find the API server")?;
    config.read_timeout = Some(SILENCE);
    // A disruption budget refuses with 429, which the client would try again for minutes.
    config.default_retry = false;
    Client::try_from(config).context("cannot make a client for the API server")
}

/// The objects of kind `K` in a namespace, or everywhere.
pub fn of<K: Resource<DynamicType = ()>>(client: &Client, namespace: Option<&str>) -> Api<DynamicObject> {
    let kind = ApiResource::erase::<K>(&());
    match namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, &kind),
        None => Api::all_with(client.clone(), &kind),
    }
}

/// An object as JSON.
pub fn to_json(object: DynamicObject) -> Value {
    let mut value = if object.data.is_object() { object.data } else { json!({}) };
    value["metadata"] = json!(object.metadata);
    value
}

/// JSON as an object that can be sent.
pub fn from_json(value: Value) -> kube::Result<DynamicObject> {
    serde_json::from_value(value).map_err(kube::Error::SerdeError)
}

/// The object with this name, if there is one.
pub async fn get(api: &Api<DynamicObject>, name: &str) -> kube::Result<Option<Value>> {
    Ok(api.get_opt(name).await?.map(to_json))
}

/// Calls `each` for every object that is selected, a page at a time.
pub async fn list(
    api: &Api<DynamicObject>,
    selection: ListParams,
    mut each: impl FnMut(Value),
) -> kube::Result<()> {
    let mut selection = selection.limit(PAGE);
    loop {
        let page = api.list(&selection).await?;
        page.items.into_iter().map(to_json).for_each(&mut each);
        selection.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if selection.continue_token.is_none() {
            return Ok(());
        }
    }
}

/// Creates an object, or gives it these fields. It returns what is stored, or for a dry run would be.
pub async fn apply(api: &Api<DynamicObject>, object: &Value, is_dry_run: bool) -> kube::Result<Value> {
    let options = PatchParams { dry_run: is_dry_run, ..PatchParams::apply("aliquot").force() };
    let name = crate::json::string(&object["metadata"]["name"]);
    api.patch(name, &options, &Patch::Apply(object)).await.map(to_json)
}

/// The HTTP status with which the API server refused a call.
pub fn status_of(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}

/// An error in a line, without the structure that the client prints after the API server's message.
pub fn explain(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message.clone(),
        other => other.to_string(),
    }
}

/// Evicts the pod with this UID and no later one of its name. A disruption budget may refuse, with status 429.
pub async fn evict(client: &Client, pod: &Subject<'_>, is_dry_run: bool) -> kube::Result<()> {
    let eviction = json!({
        "apiVersion": "policy/v1", "kind": "Eviction",
        "metadata": { "name": pod.name },
        "deleteOptions": { "preconditions": { "uid": pod.uid } },
    });
    let options = PostParams { dry_run: is_dry_run, ..PostParams::default() };
    let pods = of::<Pod>(client, pod.namespace);
    pods.create_subresource::<_, Value>("eviction", pod.name, &options, &eviction).await.map(drop)
}

/// What an Event or an eviction is about.
#[derive(Clone)]
pub struct Subject<'a> {
    /// `Pod` or `Node`.
    pub kind: &'static str,
    /// None for a node.
    pub namespace: Option<&'a str>,
    /// Its name.
    pub name: &'a str,
    /// Its UID.
    pub uid: &'a str,
}

impl std::fmt::Display for Subject<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.namespace.iter().try_for_each(|namespace| write!(f, "{namespace}/"))?;
        f.write_str(self.name)
    }
}

/// Records a warning that `kubectl describe` shows. It is logged too, so a failure loses nothing.
pub async fn warn(client: &Client, subject: Subject<'_>, reason: &str, message: &str) {
    let Subject { kind, namespace, name, uid } = subject;
    log::warn!("{kind} {subject}: {message}");
    let now = format!("{:.0}", Timestamp::now());
    let event = json!({
        "apiVersion": "v1", "kind": "Event",
        "metadata": { "generateName": "aliquot-" },
        "involvedObject": { "apiVersion": "v1", "kind": kind, "namespace": namespace, "name": name, "uid": uid },
        "type": "Warning", "reason": reason, "message": format!("{message:.1000}"),
        "source": { "component": "aliquot" },
        "firstTimestamp": now, "lastTimestamp": now, "count": 1,
    });
    let events = of::<Event>(client, Some(namespace.unwrap_or("default")));
    if let Err(error) = async { events.create(&PostParams::default(), &from_json(event)?).await }.await {
        log::warn!("cannot record an Event: {}", explain(&error));
    }
}
