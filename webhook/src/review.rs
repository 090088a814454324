//! From an AdmissionReview to its answer.
//!
//! See <https://kubernetes.io/docs/reference/access-authn-authz/extensible-admission-controllers/>.

use aliquot_cluster::json::string;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::admit::{self, Admitted, Surroundings};
use crate::cluster::Cluster;
use crate::refusal::Refusal;
use crate::request::Namespace;
use crate::rules::Rules;
use crate::{guard, pod, update};

#[derive(Deserialize)]
pub struct Review {
    request: Request,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request {
    uid: String,
    operation: String,
    namespace: Option<String>,
    sub_resource: Option<String>,
    dry_run: Option<bool>,
    #[serde(default)]
    object: Value,
    #[serde(default)]
    old_object: Value,
}

pub struct Reviewer {
    pub rules: Rules,
    /// Without it, no cards and no namespaces' settings are known.
    pub cluster: Option<Cluster>,
}

impl Reviewer {
    pub async fn answer(&self, Review { request }: Review) -> Value {
        let mut response = json!({ "uid": request.uid, "allowed": true });
        let name =
            || format!("{}/{}", request.namespace.as_deref().unwrap_or_default(), pod::name(&request.object));
        match self.decide(&request).await {
            Ok(Admitted { pod, warnings, .. }) => {
                let patch =
                    if pod.is_null() { Default::default() } else { json_patch::diff(&request.object, &pod) };
                if !patch.is_empty() {
                    log::debug!("changed pod {:?}", name());
                    response["patchType"] = "JSONPatch".into();
                    let patch = serde_json::to_vec(&patch).expect("a patch is plain JSON");
                    response["patch"] = BASE64_STANDARD.encode(patch).into();
                }
                if !warnings.is_empty() {
                    response["warnings"] = warnings.into();
                }
            }
            Err(refusal) => {
                log::info!("refused {:?}: {refusal}", name());
                let (code, reason) = match refusal {
                    Refusal::Unavailable { .. } => (503, "ServiceUnavailable"),
                    _ => (400, "BadRequest"),
                };
                response["allowed"] = false.into();
                response["status"] =
                    json!({ "code": code, "reason": reason, "message": refusal.to_string() });
            }
        }
        json!({ "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response })
    }

    async fn decide(&self, request: &Request) -> Result<Admitted, Refusal> {
        let (object, old) = (&request.object, &request.old_object);
        let warned = |warnings| Admitted { warnings, ..Admitted::default() };
        let changed = |pod| Admitted { pod, ..Admitted::default() };
        let namespace = request.namespace.as_deref().unwrap_or_default();

        match (
            string(&object["kind"]),
            request.operation.as_str(),
            request.sub_resource.as_deref().unwrap_or(""),
        ) {
            ("Pod", "CREATE", "") => {
                let admitted =
                    self.within(namespace, |it| admit::admit(object.clone(), &self.rules, it)).await??;
                let templates = self.cluster.as_ref().and_then(|cluster| cluster.templates.as_ref());
                if let (Some(template), Some(templates)) = (&admitted.template, templates) {
                    templates.provide(namespace, template, request.dry_run == Some(true)).await?;
                }
                Ok(admitted)
            }
            ("Pod", "UPDATE", "") if old.is_object() => self
                .within(namespace, |around| update::update(old, object.clone(), &self.rules, around))
                .await?
                .map(changed),
            ("Pod", "UPDATE", "ephemeralcontainers") => {
                update::add_ephemeral(old, object.clone()).map(changed)
            }
            ("ResourceClaim" | "ResourceClaimTemplate", "CREATE", "") => {
                guard::refuse_own_claim(object).map(|()| Admitted::default())
            }
            ("Namespace", "CREATE" | "UPDATE", "") => Namespace::from_json(object).check().map(warned),
            ("Deployment" | "StatefulSet" | "DaemonSet" | "Job" | "CronJob", "CREATE" | "UPDATE", "") => {
                self.within(namespace, |around| guard::foresee(object, &self.rules, around)).await.map(warned)
            }
            _ => Ok(Admitted::default()),
        }
    }

    async fn within<T>(&self, namespace: &str, decide: impl FnOnce(Surroundings) -> T) -> Result<T, Refusal> {
        let Some(cluster) = &self.cluster else {
            return Ok(decide(Surroundings { nodes: &[], namespace: &Namespace::default() }));
        };
        let namespace = cluster.namespace(namespace).await?;
        let nodes = cluster.nodes.read();
        Ok(decide(Surroundings { nodes: &Vec::from_iter(nodes.values()), namespace: &namespace }))
    }
}
