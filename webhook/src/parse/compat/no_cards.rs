//! Handles the containers that HAMi or Volcano would give no card, such as one whose count was turned down to 0.
//!
//! Such a container must be able to run although no node offers its other resources, and it must see no card although
//! CUDA's images ask for all of them. The count itself stays, because any node has 0 of a resource.

use aliquot_cluster::Tenant;
use k8s_openapi::api::core::v1::Container;

use super::common::is_zero;
use super::{hami, volcano};
use crate::config::Config;
use crate::parse::namespace::NamespaceSettings;
use crate::parse::pod::{ContainerExt, NO_DEVICES, PodExt, VISIBLE_DEVICES};
use crate::parse::resource;
use crate::parse::rewrite::{PodRewriter, Rewrite};

/// Removes the amounts that are of no card. Returns a warning for each priority that was probably meant for one.
pub fn remove_amounts(rewriter: &mut PodRewriter, config: &Config, reads_hami: bool) -> Vec<String> {
    let names = &config.compat.hami;
    let (mut rewrites, mut warnings) = (Vec::new(), Vec::new());
    for container in rewriter.pod().user_containers() {
        let mut unused = Vec::new();
        if reads_hami && hami::gives_no_card(container, names) {
            unused.extend(hami::amounts(names));
            if container.resource(&names.priority).is_some() && container.resource(&names.count).is_none() {
                let field = resource::field(container, &names.priority);
                warnings.push(format!("{field} has no effect without {}", names.count));
            }
        }
        if is_zero(container, volcano::COUNT) {
            unused.extend(volcano::AMOUNTS);
        }
        let remove =
            |name: &str| Rewrite::RemoveResource { container: container.name.clone(), name: name.into() };
        rewrites.extend(unused.into_iter().filter(|name| container.resource(name).is_some()).map(remove));
    }
    rewrites.into_iter().for_each(|rewrite| rewriter.push(rewrite));
    warnings
}

/// Hides all cards from each container that asks for 0 and gets none in another way. A container that sets NVIDIA's
/// variable itself keeps it, and gets a warning if it would see cards.
pub fn hide_cards(
    rewriter: &mut PodRewriter,
    tenants: &[Tenant],
    config: &Config,
    namespace: &NamespaceSettings,
) -> Vec<String> {
    // With `--strict`, `plan` hides the cards from every other container of a pod that has a share.
    if !config.compat.is_enabled || (config.strict && !tenants.is_empty()) {
        return Vec::new();
    }
    let reads_hami = hami::applies_to(rewriter.pod(), namespace);
    let has_no_card = |container: &&Container| {
        (is_zero(container, volcano::COUNT) || (reads_hami && is_zero(container, &config.compat.hami.count)))
            && resource::card_key(container, &config.card_resource).is_none()
            && container.claims().is_empty()
            && tenants.iter().all(|tenant| tenant.container != container.name)
    };
    let (mut rewrites, mut warnings) = (Vec::new(), Vec::new());
    for Container { name, env, .. } in rewriter.pod().user_containers().filter(has_no_card) {
        match env.iter().flatten().rfind(|variable| variable.name == VISIBLE_DEVICES) {
            None => rewrites.push(Rewrite::SetVariable {
                container: name.clone(),
                name: VISIBLE_DEVICES.into(),
                value: NO_DEVICES.into(),
            }),
            Some(own) if own.value_from.is_none() && matches!(own.value.as_deref(), None | Some("" | "none" | NO_DEVICES)) => {}
            Some(_) => warnings.push(format!(
                "container {name:?} asks for 0 cards, but its {VISIBLE_DEVICES} may give it cards with no limit"
            )),
        }
    }
    rewrites.into_iter().for_each(|rewrite| rewriter.push(rewrite));
    warnings
}
