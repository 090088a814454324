//! Reads the limits that a ResourceQuota puts on extended resources. `plan::quotas` judges whether they hold.

use aliquot_cluster::fields::Fields::{self, All, Only};
use aliquot_cluster::fields::METADATA;
use aliquot_cluster::view::View;
use k8s_openapi::api::core::v1::{ResourceQuota, ScopeSelector};
use kube::ResourceExt;

use super::pod::Quantities;

/// Describes a ResourceQuota that limits at least one extended resource.
#[derive(Clone, Debug, PartialEq)]
pub struct Quota {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// Each key is as the quota has it, such as `limits.nvidia.com/gpumem`.
    pub hard: Quantities,
    /// The quota counts only the pods that match these. Both are `None` if it counts all.
    pub scopes: (Option<Vec<String>>, Option<ScopeSelector>),
}

impl View for Quota {
    type Kind = ResourceQuota;
    const FIELDS: Fields = Only(&[
        ("metadata", METADATA),
        ("spec", Only(&[("hard", All), ("scopes", All), ("scopeSelector", All)])),
    ]);

    fn of(mut quota: ResourceQuota) -> Option<Self> {
        let spec = quota.spec.take()?;
        let mut hard = spec.hard?;
        hard.retain(|key, _| key.contains('/'));
        (!hard.is_empty()).then(|| Self {
            namespace: quota.namespace().unwrap_or_default(),
            name: quota.name_any(),
            uid: quota.uid().unwrap_or_default(),
            hard,
            scopes: (spec.scopes, spec.scope_selector),
        })
    }
}
