//! Reports how the cards are used, and checks from outside each container that its share is enforced.
//!
//! There are two sources. The shim's ledger is detailed, but the tenant could forge it. The driver's figures
//! cannot be forged: [`processes`] maps them to containers, and [`observations`] accumulates them.
//! The [`observer`] joins both sources into one [`report`] for each container on each card, and [`meters`] adds who
//! had the card's time and who fell short.
//!
//! The reports are used in three ways. The [`watchdog`] checks them against the rules in [`violations`],
//! [`status`] writes them to a file for `aliquot top`, and [`http`] serves them as [`metrics`].

mod http;
mod meters;
mod metrics;
mod observations;
mod observer;
mod processes;
mod report;
mod status;
mod violations;
#[cfg(test)]
mod violations_tests;
mod watchdog;

use std::sync::Arc;

use anyhow::Result;

use self::observer::Observer;
use crate::agent::Agent;

/// Runs the watchdog and the HTTP server. It returns only if the server fails.
pub async fn run(agent: Arc<Agent>) -> Result<()> {
    let observer = Arc::new(Observer::new(agent));
    tokio::spawn(watchdog::run(observer.clone()));
    http::serve(observer).await
}
