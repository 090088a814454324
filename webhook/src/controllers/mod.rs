//! The work that the webhook does in the background, for the whole cluster. `main` starts each controller.
//!
//! Every replica runs `certificate`, `quotas` and `templates`, whose writes are safe to repeat. Only the replica that
//! holds the Lease acts in `preemption`.

pub mod certificate;
pub mod preemption;
pub mod quotas;
pub mod templates;
