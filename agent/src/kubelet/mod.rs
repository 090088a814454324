//! The gRPC socket through which the kubelet registers the agent and has claims prepared.

mod messages;

use std::path::PathBuf;
use std::sync::Arc;

use aliquot_cluster::names::DRIVER;
use anyhow::{Context, Result, anyhow};
use axum::Router;
use axum::extract::State;
use axum::routing::{MethodRouter, post};
use tokio::net::UnixListener;
use tonic_prost::ProstCodec;

use self::messages::*;
use crate::claims::Claims;
use crate::files;
use crate::readiness::Check;

/// The kubelet sends the socket's escaped path as the HTTP/2 authority, which hyper refuses as a host.
/// Before an `@` it passes as a user's name.
const SOCKET: &str = "aliquot.dev@agent.sock";
const REGISTRATION: &str = "/pluginregistration.Registration";
const PLUGIN: &str = "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin";

/// Its removal tells the kubelet that the agent has gone.
struct Socket(PathBuf);

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = files::remove(&self.0);
    }
}

pub async fn serve(claims: Arc<Claims>) -> Result<()> {
    let socket = Socket(claims.agent.options.kubelet_dir.join("plugins_registry").join(SOCKET));
    files::remove(&socket.0)?;
    let listener = UnixListener::bind(&socket.0)
        .with_context(|| format!("cannot listen on {}; is that the kubelet's folder?", socket.0.display()))?;
    let routes = Router::new()
        .route(&format!("{REGISTRATION}/GetInfo"), unary(describe))
        .route(&format!("{REGISTRATION}/NotifyRegistrationStatus"), unary(note_registration))
        .route(&format!("{PLUGIN}/NodePrepareResources"), unary(prepare))
        .route(&format!("{PLUGIN}/NodeUnprepareResources"), unary(unprepare))
        .with_state(claims);
    Ok(axum::serve(listener, routes).await?)
}

fn unary<Question, Answer, Work>(method: fn(Arc<Claims>, Question) -> Work) -> MethodRouter<Arc<Claims>>
where
    Question: prost::Message + Default + 'static,
    Answer: prost::Message + 'static,
    Work: Future<Output = Answer> + Send + 'static,
{
    post(move |State(claims): State<Arc<Claims>>, request: axum::extract::Request| async move {
        let service = tower::service_fn(move |question: tonic::Request<Question>| {
            let work = method(claims.clone(), question.into_inner());
            async { Ok::<_, tonic::Status>(tonic::Response::new(work.await)) }
        });
        tonic::server::Grpc::new(ProstCodec::<Answer, Question>::default()).unary(service, request).await
    })
}

/// With no endpoint, the kubelet goes on using the same socket.
async fn describe(_: Arc<Claims>, _: Empty) -> PluginInfo {
    let supported_versions = vec!["v1.DRAPlugin".into()];
    PluginInfo { kind: "DRAPlugin".into(), name: DRIVER.into(), endpoint: String::new(), supported_versions }
}

async fn note_registration(claims: Arc<Claims>, status: RegistrationStatus) -> Empty {
    let refusal = || anyhow!("the kubelet refused the agent: {}", status.error);
    let outcome = status.is_registered.then_some(()).ok_or_else(refusal);
    claims.agent.readiness.set(Check::Kubelet, outcome).into_iter().for_each(|fault| log::warn!("{fault}"));
    Empty {}
}

fn complain(claim: &Claim, error: &anyhow::Error) -> String {
    log::warn!("claim {}/{}: {error:#}", claim.namespace, claim.name);
    format!("{error:#}")
}

async fn prepare(claims: Arc<Claims>, request: Request) -> PrepareResponse {
    let mut response = PrepareResponse::default();
    for claim in request.claims {
        let device = |grant: crate::claims::Grant| Device {
            request_names: vec![grant.request],
            pool_name: grant.pool,
            device_name: grant.device,
            cdi_device_ids: grant.cdi_device.into_iter().collect(),
            share_id: grant.share_id,
        };
        let outcome = match claims.prepare(&claim.namespace, &claim.name, &claim.uid).await {
            Ok(grants) => {
                Prepared { devices: grants.into_iter().map(device).collect(), error: String::new() }
            }
            Err(error) => Prepared { devices: Vec::new(), error: complain(&claim, &error) },
        };
        response.claims.insert(claim.uid, outcome);
    }
    response
}

async fn unprepare(claims: Arc<Claims>, request: Request) -> UnprepareResponse {
    let unprepare = |claim: Claim| {
        let error = claims.unprepare(&claim.uid).err().map(|error| complain(&claim, &error));
        (claim.uid, Unprepared { error: error.unwrap_or_default() })
    };
    UnprepareResponse { claims: request.claims.into_iter().map(unprepare).collect() }
}
