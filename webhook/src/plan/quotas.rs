//! Finds the entries of ResourceQuotas that limit no pod with a share, and says what to write instead.
//!
//! A quota counts the resources with which a pod is stored. The webhook replaces other systems' resources with
//! aliquot's, so a quota on those counts nothing. Kubernetes also ignores `limits.` before an extended resource,
//! although HAMi's own quotas are written that way.

use std::collections::HashSet;
use std::sync::Arc;

use aliquot_cluster::Mode;
use aliquot_cluster::objects::quantity;

use crate::config::Config;
use crate::parse::{Quota, compat, keys};

/// Returns a warning for each entry of one namespace's quotas that has no effect.
pub fn quota_warnings(quotas: &[Arc<Quota>], config: &Config) -> Vec<String> {
    idle_quotas(quotas, config).into_iter().map(|(_, message)| message).collect()
}

/// Returns the same warnings as [`quota_warnings`], each with its quota. An entry gets none if one of the quotas
/// already has its replacement.
pub fn idle_quotas<'a>(quotas: &'a [Arc<Quota>], config: &Config) -> Vec<(&'a Quota, String)> {
    let all_keys: HashSet<_> = quotas.iter().flat_map(|quota| quota.hard.keys()).collect();
    let mut found = Vec::new();
    for quota in quotas {
        for (key, amount) in &quota.hard {
            let resource = key.strip_prefix("requests.").or(key.strip_prefix("limits.")).unwrap_or(key);
            let Some((ours, factor)) = counted_as(resource, config) else { continue };
            let replacement = format!("requests.{ours}");
            if all_keys.contains(&replacement) {
                continue;
            }
            let advice = match factor.zip(quantity(amount)) {
                Some((factor, amount)) => format!("{replacement}: {}", (amount * factor as f64) as u64),
                None => replacement,
            };
            let name = &quota.name;
            found.push((
                &**quota,
                format!("the quota {name:?} on {key} limits no pod with a share; add {advice}"),
            ));
        }
    }
    found
}

/// Returns the resource of aliquot's that takes the place of `resource` in a stored pod. It comes with the number of
/// its units in one unit of the other, if that is fixed.
fn counted_as(resource: &str, config: &Config) -> Option<(&'static str, Option<u64>)> {
    if resource == config.card_resource {
        // Attach mode leaves this resource in the pod.
        return (config.mode == Mode::Dra).then_some((keys::CARDS, Some(1)));
    }
    let own = keys::RESOURCES.into_iter().find(|own| *own == resource);
    own.map(|own| (own, Some(1))).or_else(|| compat::counted_as(resource, config))
}
