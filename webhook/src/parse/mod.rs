//! Step one of admission: reads Kubernetes objects, as `k8s-openapi` types, into aliquot's own terms.
//!
//! A new pod becomes a [`Request`], which has one share for each container that gets one. This layer refuses
//! what is misspelt or contradictory. It does not know which cards the cluster has, so `plan` decides whether
//! a share can be given.

mod annotation;
mod card_choice;
pub mod compat;
pub mod injected;
pub mod keys;
mod namespace;
mod node;
pub mod object;
pub mod pod;
mod priority;
mod quota;
mod request;
pub mod resource;
mod rewrite;
mod shares;
mod workload;

pub use annotation::Annotation;
pub use card_choice::CardChoice;
pub use namespace::{NamespaceSettings, exceeds};
pub use node::CardNode;
pub use priority::HighPriorityRequest;
pub use quota::Quota;
pub use request::Request;
pub use rewrite::{PodRewriter, Rewrite};
pub use workload::Workload;
