//! The names that pods use. A slip in one must not leave a pod unlimited without a word.

pub use aliquot_cluster::names::{CARDS, CORES, MEMORY_MIB};
use serde_json::Value;

use crate::pod;
use crate::refusal::Refusal;

pub const DOMAIN: &str = "aliquot.dev/";

pub const MEMORY: &str = "aliquot.dev/memory";
pub const BURST: &str = "aliquot.dev/burst";
pub const PRIORITY: &str = "aliquot.dev/compute-priority";
pub const CARD_MODEL: &str = "aliquot.dev/card-model";
pub const PLACEMENT: &str = "aliquot.dev/placement";
pub const EXCLUSIVE: &str = "aliquot.dev/exclusive";

pub const ANNOTATIONS: [&str; 7] = [MEMORY, CORES, BURST, PRIORITY, CARD_MODEL, PLACEMENT, EXCLUSIVE];
pub const RESOURCES: [&str; 3] = [MEMORY_MIB, CORES, CARDS];

/// Whether a pod asks for a share in aliquot's own words.
pub fn asks_for_share(pod: &Value) -> bool {
    [MEMORY, CORES].iter().any(|key| pod["metadata"]["annotations"].get(key).is_some())
        || pod::containers(pod).any(|it| RESOURCES.iter().any(|key| pod::resource(it, key).is_some()))
}

/// Refuses unknown keys in aliquot's domain, and returns warnings for keys that only look like its own.
pub fn check(pod: &Value) -> Result<Vec<String>, Refusal> {
    let unknown = |kind, key: &str, advice| {
        Err(Refusal::UnknownKey { kind, key: key.chars().take(100).collect(), advice })
    };
    let mut warnings = Vec::new();

    for key in pod::keys(&pod["metadata"]["annotations"]).filter(|key| !ANNOTATIONS.contains(key)) {
        let lower_case = key.to_lowercase();
        if RESOURCES.contains(&key) {
            return unknown("annotation", key, format!("resource {key:?} under resources.limits"));
        } else if lower_case.starts_with(DOMAIN) {
            return unknown("annotation", key, format!("annotation {:?}", nearest(&lower_case, ANNOTATIONS)));
        } else if lower_case.starts_with("aliquot")
            && ["/memory", "/cores", "/burst", "/compute-priority"]
                .iter()
                .any(|end| lower_case.ends_with(end))
        {
            warnings.push(format!(
                "aliquot ignores the annotation {key:?}; its own is {:?}",
                nearest(key, ANNOTATIONS)
            ));
        }
    }
    if let Some(key) = pod::keys(&pod["metadata"]["labels"]).find(|key| key.starts_with(DOMAIN)) {
        return unknown("label", key, format!("annotation {:?}", nearest(key, ANNOTATIONS)));
    }
    let resources =
        pod::containers(pod).flat_map(|it| ["limits", "requests"].map(|part| &it["resources"][part]));
    match resources.flat_map(pod::keys).find(|key| key.starts_with(DOMAIN) && !RESOURCES.contains(key)) {
        Some(key) => unknown("resource", key, format!("resource {:?}", nearest(key, RESOURCES))),
        None => Ok(warnings),
    }
}

/// The likeliest meaning of a mistyped name.
pub fn nearest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> &'a str {
    // No valid name is longer, and the comparison takes quadratic time.
    let typed: String = typed.chars().take(320).collect();
    let likeness = |name: &&str| (strsim::jaro(&typed, name) * 1e6) as u32;
    known.into_iter().max_by_key(likeness).unwrap_or_default()
}
