//! HTTPS: `POST /mutate` and `/validate`, `GET /healthz` and `/readyz`.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use aliquot_cluster::service;
use anyhow::{Context, Result};
use axum::extract::{DefaultBodyLimit, FromRequest, Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use axum_server::accept::NoDelayAcceptor;
use axum_server::tls_rustls::RustlsConfig;

use crate::review::{Review, Reviewer};

/// The API server takes objects of up to 3 MiB, and a review can hold two.
const MAX_BODY_BYTES: usize = 7 << 20;
/// The API server has given up by then.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[group(id = "server")]
pub struct Options {
    /// The address to serve on
    #[arg(long, value_name = "IP:PORT", default_value = "0.0.0.0:8443")]
    listen: SocketAddr,
    /// How long to go on serving after SIGTERM, while the Service stops sending reviews here
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = humantime::parse_duration)]
    drain: Duration,
}

struct Server {
    reviewer: Reviewer,
    is_draining: AtomicBool,
}

pub async fn serve(Options { listen, drain }: Options, tls: RustlsConfig, reviewer: Reviewer) -> Result<()> {
    let server = Arc::new(Server { reviewer, is_draining: AtomicBool::new(false) });
    let routes = Router::new()
        .route("/mutate", post(review))
        .route("/validate", post(review))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(server.clone());

    let (handle, termination) = (axum_server::Handle::new(), service::termination()?);
    tokio::spawn({
        let handle = handle.clone();
        async move {
            termination.await;
            server.is_draining.store(true, Relaxed);
            tokio::time::sleep(drain).await;
            handle.graceful_shutdown(Some(PATIENCE));
        }
    });

    let listener = TcpListener::bind(listen).with_context(|| format!("cannot listen on {listen}"))?;
    listener.set_nonblocking(true)?;
    log::info!("listening on https://{}", listener.local_addr()?);
    let https = axum_server::from_tcp_rustls(listener, tls)?.map(|tls| tls.acceptor(NoDelayAcceptor::new()));
    Ok(https.handle(handle).serve(routes.into_make_service()).await?)
}

async fn readiness(State(server): State<Arc<Server>>) -> (StatusCode, &'static str) {
    match server.is_draining.load(Relaxed) {
        true => (StatusCode::SERVICE_UNAVAILABLE, "draining\n"),
        false => (StatusCode::OK, "ok\n"),
    }
}

async fn review(State(server): State<Arc<Server>>, request: Request) -> Response {
    let length = request.headers().get(header::CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse().ok());
    if length.is_some_and(|length: usize| length > MAX_BODY_BYTES) {
        return (StatusCode::PAYLOAD_TOO_LARGE, "a review has at most 7 MiB\n").into_response();
    }
    let mut response = match tokio::time::timeout(PATIENCE, Json::<Review>::from_request(request, &())).await
    {
        Ok(Ok(Json(review))) => Json(server.reviewer.answer(review).await).into_response(),
        Ok(Err(malformed)) => malformed.into_response(),
        Err(_) => (StatusCode::REQUEST_TIMEOUT, "the review did not arrive within 10 s\n").into_response(),
    };
    // The API server keeps its connections, and must be sent to the other replica.
    if server.is_draining.load(Relaxed) {
        response.headers_mut().insert(header::CONNECTION, header::HeaderValue::from_static("close"));
    }
    response
}
