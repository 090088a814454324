//! Finds the fields through which a pod's tenants ask for high priority.
//!
//! `plan::guards` refuses such a pod if its namespace does not allow high priority. The refusal names the field that
//! the pod's author wrote, which the tenant's share no longer shows.

use aliquot_cluster::Tenant;
use aliquot_share::Priority;
use k8s_openapi::api::core::v1::{Container, Pod};

use super::annotation::Annotation;
use super::keys;
use super::pod::PodExt;
use crate::config::Config;
use crate::refusal::Refusal;

/// HAMi's variable for priority, in which 0 means high.
const HAMI_VARIABLE: &str = "CUDA_TASK_PRIORITY";

/// Names a tenant that asks for high priority.
pub struct HighPriorityRequest {
    pub container: String,
    /// This describes the annotation, resource or variable that asks, for a message.
    pub field: String,
}

impl HighPriorityRequest {
    /// Returns the first request of any tenant. `pod` has had HAMi's resources translated into annotations, and
    /// `as_written` is its priority annotation from before that.
    pub fn find(
        pod: &Pod,
        as_written: &Annotation<Priority>,
        tenants: &[Tenant],
        config: &Config,
    ) -> Result<Option<Self>, Refusal> {
        let translated = Annotation::<Priority>::read(pod, keys::PRIORITY)?;
        let request = |container: &Container| {
            let field = if as_written.value_for(&container.name) == Some(Priority::High) {
                format!("the annotation {}", keys::PRIORITY)
            } else if translated.value_for(&container.name) == Some(Priority::High) {
                format!("the resource {}", config.compat.hami.priority)
            } else if has_high_priority_variable(container) {
                format!("the variable {HAMI_VARIABLE}")
            } else {
                return None;
            };
            Some(Self { container: container.name.clone(), field })
        };
        let is_tenant =
            |container: &&Container| tenants.iter().any(|tenant| tenant.container == container.name);
        Ok(pod.user_containers().filter(is_tenant).find_map(request))
    }
}

/// Returns whether the container's spec sets HAMi's variable to high. The webhook cannot see a value from a ConfigMap
/// or from the image. Such a value does no harm, because the shim lets no variable raise a policy's priority.
fn has_high_priority_variable(container: &Container) -> bool {
    let last = container.env.iter().flatten().rfind(|variable| variable.name == HAMI_VARIABLE);
    last.and_then(|variable| variable.value.as_deref()).is_some_and(|value| value.trim().parse() == Ok(0_u32))
}
