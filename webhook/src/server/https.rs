//! The HTTPS server. It takes reviews at `POST /mutate` and `/validate`, and probes at `GET /healthz` and
//! `/readyz`.
//!
//! After SIGTERM the server drains: it fails the readiness probe, but keeps answering for a while. A rolling
//! update therefore refuses no pod.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use aliquot_cluster::service;
use anyhow::{Context, Result};
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use axum_server::accept::NoDelayAcceptor;
use axum_server::tls_rustls::RustlsConfig;

use super::review;
use super::reviewer::Reviewer;

/// The API server takes objects of up to 3 MiB, and a review can hold two.
const MAX_BODY_BYTES: usize = 7 << 20;
/// The API server stops waiting for an answer after this long, so the webhook stops waiting for a review too.
const REVIEW_TIMEOUT: Duration = Duration::from_secs(10);

/// Holds the flags for the server.
#[derive(clap::Args)]
#[group(id = "server")]
pub struct Options {
    /// The address to serve on
    #[arg(long, value_name = "IP:PORT", default_value = "0.0.0.0:8443")]
    listen: SocketAddr,
    /// How long to keep serving after SIGTERM, while the Service stops sending reviews here
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = humantime::parse_duration)]
    drain: Duration,
}

/// Holds the state that all connections share.
struct Server {
    reviewer: Reviewer,
    is_draining: AtomicBool,
}

/// Serves until the process is told to terminate and has drained.
pub async fn serve(Options { listen, drain }: Options, tls: RustlsConfig, reviewer: Reviewer) -> Result<()> {
    let server = Arc::new(Server { reviewer, is_draining: AtomicBool::new(false) });
    let routes = Router::new()
        .route("/mutate", post(handle_review))
        .route("/validate", post(handle_review))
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
            handle.graceful_shutdown(Some(REVIEW_TIMEOUT));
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

async fn handle_review(State(server): State<Arc<Server>>, request: Request) -> Response {
    // The body limit takes effect only after that many bytes have been read, so the header is checked first.
    let length =
        request.headers().get(header::CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse().ok());
    if length.is_some_and(|length: usize| length > MAX_BODY_BYTES) {
        return (StatusCode::PAYLOAD_TOO_LARGE, "a review may be at most 7 MiB\n").into_response();
    }
    let mut response = match tokio::time::timeout(REVIEW_TIMEOUT, Bytes::from_request(request, &())).await {
        Ok(Ok(body)) => match review::decode(&body) {
            Ok(request) => Json(review::answer(&server.reviewer, request).await).into_response(),
            Err(reason) => {
                (StatusCode::BAD_REQUEST, format!("cannot read the review: {reason}\n")).into_response()
            }
        },
        Ok(Err(rejection)) => rejection.into_response(),
        Err(_) => (StatusCode::REQUEST_TIMEOUT, "the review did not arrive within 10 s\n").into_response(),
    };
    // The API server reuses its connections. Closing this one makes it connect to another replica.
    if server.is_draining.load(Relaxed) {
        response.headers_mut().insert(header::CONNECTION, header::HeaderValue::from_static("close"));
    }
    response
}
