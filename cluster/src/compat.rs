//! Keeps the crate's retired items working, for programs that depend on this repository. Most of them read
//! Kubernetes objects as plain JSON. `lib`, `api` and `service` re-export each item at its original path.

#![allow(deprecated, reason = "the retired items call each other")]

use kube::api::{Api, ApiResource, DynamicObject, PartialObjectMeta};
use kube::runtime::watcher::Config;
use kube::{Client, Resource};
use serde_json::{Value, json};

use crate::booking::Booking;
use crate::cache::Cache;
use crate::card::Room;
use crate::failure_log::FailureLog;
use crate::hold::Hold;
use crate::names::{BOOKING, DRIVER, HOLD};

/// Reads objects as plain JSON. A value of the wrong type counts as absent.
#[deprecated(note = "read objects through the types of `k8s-openapi`")]
pub mod json {
    use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
    use serde_json::Value;

    /// Returns a list's elements.
    pub fn items(list: &Value) -> &[Value] {
        list.as_array().map_or(&[], Vec::as_slice)
    }

    /// Returns a map's entries.
    pub fn entries(map: &Value) -> impl Iterator<Item = (&str, &Value)> {
        map.as_object().into_iter().flatten().map(|(key, value)| (key.as_str(), value))
    }

    /// Returns a string's text, or the empty string for any other value.
    pub fn string(value: &Value) -> &str {
        value.as_str().unwrap_or_default()
    }

    /// Returns the number that a Kubernetes quantity such as `8k`, `4Gi` or `250m` stands for.
    pub fn quantity(value: &Value) -> Option<f64> {
        match value {
            Value::String(text) => crate::objects::quantity(&Quantity(text.clone())),
            other => other.as_f64(),
        }
    }
}

/// Calls the API server with objects as plain JSON.
pub mod api {
    use kube::api::{Api, ApiResource, DynamicObject, ListParams};
    use kube::{Client, Resource};
    use serde_json::{Value, json};

    use crate::client::{for_each_object, server_side_apply};

    /// Returns an untyped handle on the objects of kind `K` in one namespace, or in all of them.
    #[deprecated(note = "use `kube::Api<K>`")]
    pub fn of<K: Resource<DynamicType = ()>>(client: &Client, namespace: Option<&str>) -> Api<DynamicObject> {
        let kind = ApiResource::erase::<K>(&());
        match namespace {
            Some(namespace) => Api::namespaced_with(client.clone(), namespace, &kind),
            None => Api::all_with(client.clone(), &kind),
        }
    }

    /// Converts an object to JSON, without its `apiVersion` and `kind`.
    #[deprecated(note = "use `kube::Api<K>`, which returns typed objects")]
    pub fn to_json(object: DynamicObject) -> Value {
        let mut value = if object.data.is_object() { object.data } else { json!({}) };
        value["metadata"] = json!(object.metadata);
        value
    }

    /// Converts JSON to an object that can be sent.
    #[deprecated(note = "use `kube::Api<K>`, which takes typed objects")]
    pub fn from_json(value: Value) -> kube::Result<DynamicObject> {
        serde_json::from_value(value).map_err(kube::Error::SerdeError)
    }

    /// Returns the object with this name, if there is one.
    #[deprecated(note = "use `kube::Api::get_opt`")]
    pub async fn get(api: &Api<DynamicObject>, name: &str) -> kube::Result<Option<Value>> {
        Ok(api.get_opt(name).await?.map(to_json))
    }

    /// Calls `each` with every selected object, a page at a time.
    #[deprecated(note = "use `kube::Api::list`")]
    pub async fn list(
        api: &Api<DynamicObject>,
        selection: ListParams,
        mut each: impl FnMut(Value),
    ) -> kube::Result<()> {
        for_each_object(api, selection, |object| each(to_json(object))).await
    }

    /// Creates `object`, or sets its fields if it exists. Returns what is stored, or in a dry run would be.
    #[deprecated(note = "use `kube::Api::patch` with `Patch::Apply`")]
    pub async fn apply(api: &Api<DynamicObject>, object: &Value, is_dry_run: bool) -> kube::Result<Value> {
        server_side_apply(api, &from_json(object.clone())?, is_dry_run).await.map(to_json)
    }
}

impl Booking {
    /// Returns the booking in a pod's annotations.
    #[deprecated(note = "use `from_metadata`")]
    pub fn of_pod(pod: &Value) -> Option<Self> {
        Self::from_annotation(pod["metadata"]["annotations"][BOOKING].as_str()?)
    }
}

impl Hold {
    /// Returns the hold in a pod's annotations.
    #[deprecated(note = "use `from_metadata`")]
    pub fn of_pod(pod: &Value) -> Option<Self> {
        serde_json::from_str(pod["metadata"]["annotations"][HOLD].as_str()?).ok()
    }
}

impl Room {
    /// Returns aliquot's entries in a ResourceClaim's allocation, each with the room that it books.
    #[deprecated(note = "use `Room::booked_by`")]
    pub fn allocated(claim: &Value) -> impl Iterator<Item = (&Value, Self)> {
        let results = json::items(&claim["status"]["allocation"]["devices"]["results"]).iter();
        results.filter(|result| result["driver"] == DRIVER).map(|result| {
            (result, Self::from_capacities(|name| json::quantity(&result["consumedCapacity"][name])))
        })
    }
}

/// Logs a step's error once, however often the step fails in the same way.
#[deprecated(note = "renamed to `FailureLog`")]
#[derive(Default)]
pub struct Complaint(FailureLog);

impl Complaint {
    /// Returns the value of a success. Logs an error, unless the previous outcome was the same error.
    pub fn about<T>(&mut self, outcome: anyhow::Result<T>) -> Option<T> {
        self.0.report(outcome)
    }
}

impl<T: PartialEq + Send + Sync + 'static> Cache<T> {
    /// Watches the selected objects of kind `K`, and stores what `digest` makes of each object's JSON.
    #[deprecated(note = "watch typed objects, with `Cache::watch` or `kube::runtime::reflector`")]
    pub fn follow<K: Resource<DynamicType = ()>>(
        client: &Client,
        selection: Config,
        digest: impl Fn(Value) -> Option<T> + Send + 'static,
    ) -> Self {
        Self::spawn(api::of::<K>(client, None), selection, move |object| digest(api::to_json(object)))
    }

    /// Works like [`Self::follow`], but the API server sends only each object's metadata.
    #[deprecated(note = "watch `PartialObjectMeta<K>`, with `Cache::watch` or `kube::runtime::reflector`")]
    pub fn follow_metadata<K: Resource<DynamicType = ()>>(
        client: &Client,
        selection: Config,
        digest: impl Fn(Value) -> Option<T> + Send + 'static,
    ) -> Self {
        let api =
            Api::<PartialObjectMeta<DynamicObject>>::all_with(client.clone(), &ApiResource::erase::<K>(&()));
        Self::spawn(api, selection, move |object| digest(json!({ "metadata": object.metadata })))
    }
}
