//! Decodes an AdmissionReview, and encodes the answer to it. The [`Reviewer`] decides what the answer is.
//!
//! See <https://kubernetes.io/docs/reference/access-authn-authz/extensible-admission-controllers/>.

use base64::prelude::{BASE64_STANDARD, Engine};
use kube::ResourceExt;
use kube::api::DynamicObject;
use kube::core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview};
use serde_json::{Value, json};

use super::reviewer::{Allowed, Reviewer};
use crate::parse::object::without_unreadable_fields;
use crate::refusal::Refusal;

/// Returns the request in the body of an HTTP call, or says why the body is not a review.
pub fn decode(body: &[u8]) -> Result<AdmissionRequest<DynamicObject>, String> {
    let review: AdmissionReview<DynamicObject> = match serde_json::from_slice(body) {
        Ok(review) => review,
        // A `DynamicObject` has typed metadata, so one odd field there would make the whole review
        // unreadable.
        Err(_) => {
            without_unreadable_fields(&serde_json::from_slice(body).map_err(|error| error.to_string())?)?
        }
    };
    review.try_into().map_err(|_| "the review has no readable request".into())
}

/// Returns the AdmissionReview that answers a request.
pub async fn answer(reviewer: &Reviewer, request: AdmissionRequest<DynamicObject>) -> Value {
    let mut response = AdmissionResponse::from(&request);
    // A pod that a controller creates has only a prefix for its name so far, which `name_any` returns.
    let name = request.object.as_ref().map(ResourceExt::name_any).unwrap_or_default();
    let subject = format!("{}/{name}", request.namespace.as_deref().unwrap_or_default());

    let Allowed { patch, warnings } = match reviewer.decide(request).await {
        Ok(allowed) => allowed,
        Err(refusal) => {
            log::info!("refused {subject:?}: {refusal}");
            return json!(deny(response, &refusal).into_review());
        }
    };
    response.warnings = (!warnings.is_empty()).then_some(warnings);
    let mut review = json!(response.into_review());
    if !patch.is_empty() {
        log::debug!("changed pod {subject:?}");
        // Kubernetes specifies base64 here. `kube`'s `with_patch` would send a list with a number for each
        // byte.
        let patch = serde_json::to_vec(&patch).expect("a patch is valid JSON");
        review["response"]["patch"] = BASE64_STANDARD.encode(patch).into();
        review["response"]["patchType"] = "JSONPatch".into();
    }
    review
}

fn deny(mut response: AdmissionResponse, refusal: &Refusal) -> AdmissionResponse {
    let (code, reason) = match refusal {
        Refusal::Unavailable { .. } => (503, "ServiceUnavailable"),
        _ => (400, "BadRequest"),
    };
    response.result.code = code;
    response.result.reason = reason.into();
    response.deny(refusal)
}
