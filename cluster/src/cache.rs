//! A watched set of objects, of which only a digest is kept.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use kube::api::{Api, ApiResource, DynamicObject, PartialObjectMeta};
use kube::runtime::watcher::{Config, Event, watcher};
use kube::{Client, Resource};
use parking_lot::{RwLock, RwLockReadGuard};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::api;

const RETRY: Duration = Duration::from_secs(2);
/// Small, since a page is the most that is ever in memory whole.
const PAGE: u32 = 50;

/// A namespace, empty if there is none, and a name.
pub type Key = (String, String);

/// The digests of the objects that are there now. It follows them for as long as the process runs.
pub struct Cache<T> {
    digests: Arc<RwLock<BTreeMap<Key, T>>>,
    /// Whether the first list has come. It is sent again at each change.
    is_filled: watch::Receiver<bool>,
}

impl<T> Clone for Cache<T> {
    fn clone(&self) -> Self {
        Self { digests: self.digests.clone(), is_filled: self.is_filled.clone() }
    }
}

impl<T: PartialEq + Send + Sync + 'static> Cache<T> {
    /// Follows the selected objects of kind `K`. Those of which `digest` makes nothing are left out.
    pub fn follow<K: Resource<DynamicType = ()>>(
        client: &Client,
        selection: Config,
        digest: impl Fn(Value) -> Option<T> + Send + 'static,
    ) -> Self {
        Self::start(api::of::<K>(client, None), selection, move |object| digest(api::to_json(object)))
    }

    /// The same, where the digest needs only the metadata, which is all that is then sent.
    pub fn follow_metadata<K: Resource<DynamicType = ()>>(
        client: &Client,
        selection: Config,
        digest: impl Fn(Value) -> Option<T> + Send + 'static,
    ) -> Self {
        let api =
            Api::<PartialObjectMeta<DynamicObject>>::all_with(client.clone(), &ApiResource::erase::<K>(&()));
        Self::start(api, selection, move |object| digest(json!({ "metadata": object.metadata })))
    }

    fn start<O>(api: Api<O>, selection: Config, digest: impl Fn(O) -> Option<T> + Send + 'static) -> Self
    where
        O: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let (changes, is_filled) = watch::channel(false);
        let cache = Self { digests: Arc::default(), is_filled };
        let digests = cache.digests.clone();
        let key = |object: &O| {
            let metadata = object.meta();
            (metadata.namespace.clone().unwrap_or_default(), metadata.name.clone().unwrap_or_default())
        };
        tokio::spawn(async move {
            let what = api.resource_url().to_owned();
            let mut events = watcher(api, selection.page_size(PAGE)).boxed();
            // A new list replaces the old one whole, so what went while the watch was down goes too.
            let mut listed = BTreeMap::new();
            while let Some(event) = events.next().await {
                let (key, now) = match event {
                    Ok(Event::Apply(object)) => (key(&object), digest(object)),
                    Ok(Event::Delete(object)) => (key(&object), None),
                    Ok(Event::Init) => {
                        listed.clear();
                        continue;
                    }
                    Ok(Event::InitApply(object)) => {
                        listed.extend(Some(key(&object)).zip(digest(object)));
                        continue;
                    }
                    Ok(Event::InitDone) => {
                        *digests.write() = std::mem::take(&mut listed);
                        changes.send_replace(true);
                        continue;
                    }
                    Err(error) => {
                        log::warn!("cannot watch {what}: {error}");
                        tokio::time::sleep(RETRY).await;
                        continue;
                    }
                };
                let mut digests = digests.write();
                if digests.get(&key) != now.as_ref() {
                    match now {
                        Some(now) => digests.insert(key, now),
                        None => digests.remove(&key),
                    };
                    changes.send_modify(|_| ());
                }
            }
        });
        cache
    }

    /// What is known now. Do not keep it across a wait.
    pub fn read(&self) -> RwLockReadGuard<'_, BTreeMap<Key, T>> {
        self.digests.read()
    }

    /// Waits for the first list.
    pub async fn filled(mut self) -> Self {
        let _ = self.is_filled.wait_for(|&is_filled| is_filled).await;
        self
    }

    /// Waits until a digest has changed since this copy last waited.
    pub async fn changed(&mut self) {
        let _ = self.is_filled.changed().await;
    }
}
