//! Serves `/metrics` for Prometheus, and `/healthz` and `/readyz` for the kubelet's probes.

use std::sync::Arc;

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use tokio::net::TcpListener;

use super::metrics;
use super::observer::Observer;

/// Serves the three paths on the address given by `--listen`.
pub async fn serve(observer: Arc<Observer>) -> Result<()> {
    let address = observer.agent.options.listen;
    let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    log::info!("listening on http://{}", listener.local_addr()?);
    let routes = Router::new()
        .route("/metrics", get(scrape))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness))
        .with_state(observer);
    Ok(axum::serve(listener, routes).await?)
}

/// Answers `ok`, or lists the reasons why the agent is not ready.
async fn readiness(State(observer): State<Arc<Observer>>) -> (StatusCode, String) {
    let failures = observer.agent.readiness.failures();
    if failures.is_empty() {
        (StatusCode::OK, "ok\n".into())
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, failures.join("\n") + "\n")
    }
}

/// Reads every ledger afresh, and answers with the metrics.
async fn scrape(State(observer): State<Arc<Observer>>) -> impl IntoResponse {
    let agent = &observer.agent;
    let inventory = agent.cards.latest();
    let containers = observer.container_reports(&inventory);
    let text = metrics::render(&metrics::Scrape {
        node: &agent.options.node,
        is_ready: agent.readiness.failures().is_empty(),
        driver_version: inventory.driver_version(),
        cards: &observer.card_reports(&inventory, &containers),
        containers: &containers,
    });
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}
