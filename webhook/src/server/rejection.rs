//! The reasons for which a call gets an HTTP error, and no answer to its review.
//!
//! The API server treats such an error as the webhook's `failurePolicy` says. A pod with a share is therefore refused,
//! and an object that could only have had warnings is admitted.

use aliquot_cluster::text::printable;
use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::json;

/// Says why a review is not answered.
#[derive(Debug, thiserror::Error)]
pub enum Rejection {
    #[error("cannot read the review: {0}")]
    Unreadable(String),
    #[error("a review may be at most {0} MiB")]
    TooLarge(usize),
    #[error("a review may hold at most {objects} JSON objects and {values} values; make the pod smaller")]
    TooManyValues { objects: usize, values: usize },
    #[error("the review did not arrive within {0} s")]
    TooSlow(u64),
    #[error("aliquot's webhook is too busy to review this; try again")]
    Busy,
}

impl IntoResponse for Rejection {
    /// Answers with a Kubernetes `Status`, whose message the API server passes on to the user.
    fn into_response(self) -> Response {
        let code = match self {
            Self::Unreadable(_) => StatusCode::BAD_REQUEST,
            Self::TooLarge(_) | Self::TooManyValues { .. } => StatusCode::PAYLOAD_TOO_LARGE,
            Self::TooSlow(_) => StatusCode::REQUEST_TIMEOUT,
            Self::Busy => StatusCode::SERVICE_UNAVAILABLE,
        };
        let status = json!({
            "apiVersion": "v1", "kind": "Status", "status": "Failure",
            "code": code.as_u16(), "message": printable(&self.to_string(), 1000),
        });
        (code, Json(status)).into_response()
    }
}
