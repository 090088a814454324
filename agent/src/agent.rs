//! The state that the agent's tasks share. `main` creates it, and passes it to `modes` and `observe`.

use kube::Client;

use crate::inventory::{CardPoller, Pods};
use crate::options::Options;
use crate::readiness::Readiness;

/// Holds the settings, the API client, and the current view of the node.
pub struct Agent {
    pub options: Options,
    pub client: Client,
    pub cards: CardPoller,
    pub pods: Pods,
    pub readiness: Readiness,
}

impl Agent {
    /// Starts to poll the node's cards and to watch its pods.
    pub fn start(options: Options, client: Client) -> Self {
        Self {
            cards: CardPoller::start(options.driver_root.as_deref()),
            pods: Pods::watch(&client, &options.node),
            readiness: Readiness::new(options.mode),
            options,
            client,
        }
    }
}
