//! `GET /metrics`, `/healthz` and `/readyz`.

use std::sync::Arc;

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use tokio::net::TcpListener;

use crate::{Agent, metrics, tenants};

pub async fn serve(agent: Arc<Agent>) -> Result<()> {
    let address = agent.options.listen;
    let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    log::info!("listening on http://{}", listener.local_addr()?);
    let routes = Router::new()
        .route("/metrics", get(scrape))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness))
        .with_state(agent);
    Ok(axum::serve(listener, routes).await?)
}

async fn readiness(State(agent): State<Arc<Agent>>) -> (StatusCode, String) {
    match agent.readiness.faults() {
        none if none.is_empty() => (StatusCode::OK, "ok\n".into()),
        faults => (StatusCode::SERVICE_UNAVAILABLE, faults.join("\n") + "\n"),
    }
}

async fn scrape(State(agent): State<Arc<Agent>>) -> impl IntoResponse {
    let (survey, is_ready) = (agent.survey(), agent.readiness.faults().is_empty());
    let rows = tenants::gather(&agent, &survey);
    let text = metrics::render(&agent, is_ready, &survey, &rows);
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}
