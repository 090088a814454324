//! Warns of HAMi's, Volcano's and KAI's keys that are misspelt, or are where nothing reads them.
//!
//! `keys` refuses such a mistake in one of aliquot's own keys. These keys are not aliquot's, and another program may
//! have a use for them, so they only get a warning.

use aliquot_cluster::objects::{label, quantity};
use itertools::Itertools;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::{hami, kai, scheduler, volcano};
use crate::config::Config;
use crate::parse::card_choice::CardChoice;
use crate::parse::pod::{ContainerExt, PodExt};
use crate::parse::{keys, resource};

/// A key is taken for a misspelling if this many edits turn its letters and digits into those of a known one.
const MAX_EDITS: usize = 2;
/// These words in a key's domain show that it is meant for one of the three systems.
const MAKERS: [&str; 5] = ["nvidia", "hami", "volcano", "kai", "run.ai"];

/// Names a place in which an object can have a key.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Place {
    Annotation,
    Label,
    Resource,
}

impl Place {
    fn name(self) -> &'static str {
        match self {
            Self::Annotation => "annotation",
            Self::Label => "label",
            Self::Resource => "resource",
        }
    }

    /// Says where a key of this kind belongs, for a message.
    fn advice(self) -> &'static str {
        match self {
            Self::Annotation => "in the pod's annotations",
            Self::Label => "in the pod's labels",
            Self::Resource => "under a container's resources.limits",
        }
    }
}

/// Holds the keys that the three systems read in a pod, each with its place.
struct KnownKeys<'a>(Vec<(&'a str, Place)>);

/// Returns the resource of HAMi's or Volcano's that `key` was probably meant to be, unless it is spelt correctly.
pub fn meant_resource<'a>(key: &str, config: &'a Config) -> Option<&'a str> {
    let (count, lower_case) = (config.compat.hami.count.as_str(), key.to_ascii_lowercase());
    if [count, &config.card_resource].contains(&key) || !config.compat.is_enabled {
        return None;
    }
    if lower_case.strip_suffix('s').unwrap_or(&lower_case) == count {
        return Some(count);
    }
    let (meant, place) = KnownKeys::new(config).meant_by(key, Place::Resource)?;
    (meant != key && place == Place::Resource).then_some(meant)
}

impl<'a> KnownKeys<'a> {
    /// Lists the keys, or none without `--compatibility`. HAMi's count is left out, since it is NVIDIA's key too.
    fn new(config: &'a Config) -> Self {
        if !config.compat.is_enabled {
            return Self(Vec::new());
        }
        let resources =
            hami::amounts(&config.compat.hami).into_iter().chain(volcano::AMOUNTS).chain([volcano::COUNT]);
        let annotations = hami::ANNOTATIONS
            .into_iter()
            .chain(CardChoice::hami_keys())
            .chain(kai::ANNOTATIONS)
            .chain([volcano::MODE]);
        let known = resources
            .map(|key| (key, Place::Resource))
            .chain(annotations.map(|key| (key, Place::Annotation)));
        Self(known.chain([(keys::HAMI_OPT_OUT, Place::Label)]).collect())
    }

    /// Returns the known key that `key` is, or was probably meant to be.
    fn meant_by(&self, key: &str, place: Place) -> Option<(&'a str, Place)> {
        if let Some(exact) = self.find(|known| known == key) {
            return Some(exact);
        }
        let key = key.to_ascii_lowercase();
        if key.starts_with("nvidia.com/gpu.") {
            // NVIDIA's own labels and renamed resources start in this way.
            None
        } else if place == Place::Resource && is_sharing_resource(&key) {
            let resources = self.0.iter().filter(|(_, place)| *place == Place::Resource);
            let nearest = keys::nearest(&key, resources.map(|(known, _)| *known));
            self.find(|known| known == nearest)
        } else {
            self.like(&key)
        }
    }

    /// Returns a known key that is spelt nearly like `key`, or has the same name in another system's domain.
    fn like(&self, key: &str) -> Option<(&'a str, Place)> {
        let (domain, name) = key.rsplit_once('/').unwrap_or(("", key));
        let has_their_domain = MAKERS.iter().any(|maker| domain.contains(maker));
        // This quick test rules out nearly all of a pod's keys.
        if !(has_their_domain || name.contains("gpu") || name.contains("fraction")) {
            return None;
        }
        let (whole, name) = (letters(key), letters(name));
        let edits = |known: &str| {
            let known = letters(known);
            (whole.len().abs_diff(known.len()) <= MAX_EDITS).then(|| strsim::osa_distance(&whole, &known))
        };
        let spellings = self.0.iter().filter_map(|&entry| Some((edits(entry.0)?, entry)));
        match spellings.min_by_key(|&(edits, _)| edits) {
            Some((..=MAX_EDITS, entry)) => Some(entry),
            _ if name.contains("gpu") && (has_their_domain || domain.is_empty()) => {
                self.find(|known| known.rsplit('/').next().is_some_and(|known| letters(known) == name))
            }
            _ => None,
        }
    }

    fn find(&self, is_wanted: impl Fn(&str) -> bool) -> Option<(&'a str, Place)> {
        self.0.iter().copied().find(|(known, _)| is_wanted(known))
    }
}

/// Returns whether a resource is of a family that only HAMi's or Volcano's device plugins offer.
fn is_sharing_resource(key: &str) -> bool {
    match key.split_once('/') {
        Some(("nvidia.com", name)) => name.contains("gpu") && name != "gpu" && name != "pgpu",
        Some(("volcano.sh", name)) => name.contains("gpu"),
        _ => false,
    }
}

fn letters(key: &str) -> String {
    key.chars().filter(char::is_ascii_alphanumeric).collect()
}

fn keys_of(metadata: &ObjectMeta) -> impl Iterator<Item = (&str, Place)> {
    let maps = [(&metadata.annotations, Place::Annotation), (&metadata.labels, Place::Label)];
    maps.into_iter().flat_map(|(map, place)| map.iter().flatten().map(move |(key, _)| (key.as_str(), place)))
}

/// Returns a warning for each of a pod's keys that is misspelt or in the wrong place.
pub fn in_pod(pod: &Pod, config: &Config) -> Vec<String> {
    let known = KnownKeys::new(config);
    let resources = pod.user_containers().flat_map(|it| it.limits().keys().chain(it.requests().keys()));
    let resources = resources.filter(|key| ![&config.card_resource, &config.compat.hami.count].contains(key));
    let warning = |(key, place): (&str, Place)| {
        let as_resource = (place == Place::Resource).then(|| meant_resource(key, config)).flatten();
        let (meant, right_place) =
            as_resource.map(|meant| (meant, place)).or_else(|| known.meant_by(key, place))?;
        let (kind, advice) = (place.name(), right_place.advice());
        if meant != key {
            Some(format!("aliquot ignores the {kind} {key:?}; did you mean {meant:?}, {advice}?"))
        } else {
            (place != right_place).then(|| format!("the {kind} {key} has no effect; write it {advice}"))
        }
    };
    let all = keys_of(&pod.metadata).chain(resources.map(|key| (key.as_str(), Place::Resource)));
    let mut warnings = Vec::from_iter(all.unique().filter_map(warning));

    let by_container = format!("write {} with a list of containers", keys::MEMORY);
    warnings.extend(
        kai::container_keys(pod).map(|key| format!("aliquot ignores the annotation {key:?}; {by_container}")),
    );

    // Kubernetes would refuse such a pod, but the translation removes both amounts before it looks.
    for container in pod.user_containers() {
        for (key, request) in
            container.requests().iter().filter(|(key, _)| known.0.contains(&(key.as_str(), Place::Resource)))
        {
            if container.limits().get(key).is_some_and(|limit| quantity(limit) != quantity(request)) {
                let field = resource::field(container, key);
                warnings
                    .push(format!("{field}: the request differs from the limit, and only the limit counts"));
            }
        }
    }
    warnings
}

/// Returns the keys of a pod's annotations that the three systems read only if the pod has a share.
pub fn annotations_for_a_share<'a>(pod: &Pod, config: &'a Config) -> Vec<&'a str> {
    let known = KnownKeys::new(config).0.into_iter();
    known
        .filter(|&(key, place)| place == Place::Annotation && pod.annotation(key).is_some())
        .map(|(key, _)| key)
        .collect()
}

/// Returns a warning for each key in a workload's own metadata that its pods need, and do not inherit.
pub fn on_workload(kind: &str, metadata: &ObjectMeta, pod: &Pod, config: &Config) -> Vec<String> {
    let known = KnownKeys::new(config);
    let warning = |(key, place): (&str, Place)| {
        let (meant, right_place) = known.meant_by(key, place)?;
        let has_it = match right_place {
            Place::Annotation => pod.annotation(meant).is_some(),
            Place::Label => label(&pod.metadata, meant).is_some(),
            Place::Resource => pod.user_containers().any(|container| container.resource(meant).is_some()),
        };
        let (subject, advice) = (if meant == key { "it" } else { meant }, right_place.advice());
        (!has_it).then(|| {
            format!("{key} has no effect on the {kind}; put {subject} on the pod template, {advice}")
        })
    };
    let mut warnings = Vec::from_iter(keys_of(metadata).filter_map(warning));
    if config.compat.is_enabled && scheduler::is_default(pod.spec().scheduler_name.as_ref(), config) {
        warnings.extend(scheduler::warnings(metadata));
    }
    warnings
}

/// Returns a warning for each key of a namespace's that only a pod can have.
pub fn on_namespace(metadata: &ObjectMeta, config: &Config) -> Vec<String> {
    let known = KnownKeys::new(config);
    let warning = |(key, place): (&str, Place)| match known.meant_by(key, place)? {
        (meant, Place::Label) if (meant, Place::Label) == (key, place) => None,
        (meant, Place::Label) => {
            Some(format!("the {} {key} has no effect; write the label {meant}", place.name()))
        }
        (meant, right_place) => {
            Some(format!("{key} has no effect on a namespace; write {meant} {}", right_place.advice()))
        }
    };
    keys_of(metadata).filter_map(warning).collect()
}
