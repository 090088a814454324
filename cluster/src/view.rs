//! Reduces each listed or watched object to what its reader needs, while the API server's answer is being parsed.
//!
//! With `kube`'s usual types, a whole page of parsed objects is in memory at once, and one object that the types
//! cannot hold fails its page for ever. An `Api<Viewed<V>>` has neither fault.

use std::borrow::Cow;
use std::fmt::Debug;

use kube::Resource;
use kube::api::ObjectMeta;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

use crate::fields::Fields::{All, Only};
use crate::fields::{Allowance, Fields, METADATA, without_unreadable_fields};

/// Pods are listed in pages of this many. The text of one pod can have 3 MiB, and `kube` copies a page's text twice.
pub const PODS_PER_PAGE: u32 = 10;

/// Holds what one reader needs to know of an object.
pub trait View: Clone + Debug {
    /// This is the object's type in `k8s-openapi`.
    type Kind: Resource<DynamicType = ()> + DeserializeOwned;
    /// The object that [`Self::of`] gets has only these fields. They must include its [`METADATA`].
    const FIELDS: Fields;

    /// Returns the view, or `None` if the object is of no interest.
    fn of(object: Self::Kind) -> Option<Self>;
}

/// Holds an object with all of its spec and its status.
#[derive(Clone, Debug)]
pub struct Whole<K>(pub K);

impl<K: Resource<DynamicType = ()> + DeserializeOwned + Clone + Debug> View for Whole<K> {
    type Kind = K;
    const FIELDS: Fields = Only(&[("metadata", METADATA), ("spec", All), ("status", All)]);

    fn of(object: K) -> Option<Self> {
        Some(Self(object))
    }
}

/// Takes the place of an object in `kube`'s lists and watches.
#[derive(Clone, Debug)]
pub struct Viewed<V> {
    /// This has only what a watch needs: the name, the namespace and the resource version.
    metadata: ObjectMeta,
    /// The view is `None` if the object is of no interest, or bears no resemblance to its kind.
    pub view: Option<V>,
}

impl<'de, V: View> Deserialize<'de> for Viewed<V> {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        // The API server limits the size of an object.
        let json = V::FIELDS.read(json, &Allowance::new(usize::MAX, usize::MAX))?;
        let [name, namespace, resource_version] = ["name", "namespace", "resourceVersion"]
            .map(|key| json["metadata"][key].as_str().map(str::to_owned));
        let object = without_unreadable_fields(&json).inspect_err(|cause| {
            log::warn!(
                "cannot read the {} {:?}: {cause}",
                V::Kind::kind(&()),
                name.as_deref().unwrap_or_default()
            );
        });
        let metadata = ObjectMeta { name, namespace, resource_version, ..ObjectMeta::default() };
        Ok(Self { metadata, view: object.ok().and_then(V::of) })
    }
}

impl<V: View> Resource for Viewed<V> {
    type DynamicType = ();
    type Scope = <V::Kind as Resource>::Scope;

    fn kind(unit: &()) -> Cow<'_, str> {
        V::Kind::kind(unit)
    }

    fn group(unit: &()) -> Cow<'_, str> {
        V::Kind::group(unit)
    }

    fn version(unit: &()) -> Cow<'_, str> {
        V::Kind::version(unit)
    }

    fn plural(unit: &()) -> Cow<'_, str> {
        V::Kind::plural(unit)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;
    use kube::runtime::watcher::Config;
    use kube::{Api, ResourceExt};
    use serde_json::json;

    use super::*;
    use crate::cache::ObjectCache;
    use crate::fake_server::{FakeServer, pod};

    #[tokio::test]
    async fn an_object_that_the_types_cannot_read_stalls_neither_a_list_nor_a_watch() {
        let odd = |name| {
            let mut pod = pod(name, "Running");
            pod["spec"] = json!({ "hostUsers": "Auto" });
            pod
        };
        let (client, mut server) = FakeServer::start();
        let name = |pod: Viewed<Whole<Pod>>| Some(pod.view?.0.name_any());
        let cache = ObjectCache::watch(Api::all(client), Config::default().page_size(PODS_PER_PAGE), name);

        let request = server.answer_list(&[odd("a"), json!(7), pod("b", "Running")], "").await;
        server.answer_watch("ADDED", odd("c")).await;
        // The second watch is requested only after the first one's event has been handled.
        server.answer_watch("ADDED", odd("c")).await;

        assert!(request.uri.contains("limit=10"), "{}", request.uri);
        assert_eq!(Vec::from_iter(cache.all().iter().map(|name| name.as_str())), ["a", "b", "c"]);
    }
}
