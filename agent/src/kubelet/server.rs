//! Listens on the Unix socket through which the kubelet calls the agent. One socket carries both the
//! registration service and the DRA service.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tokio::net::UnixListener;
use tonic::service::Routes;

use super::paths;
use super::proto::dra::dra_plugin_server::{DraPlugin, DraPluginServer};
use super::proto::registration::registration_server::RegistrationServer;
use super::registration::Registrar;
use crate::files;

/// Removes the socket's file when dropped, which tells the kubelet that the agent has stopped.
struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = files::remove(&self.0);
    }
}

/// Serves `plugin` to the kubelet until the future is dropped. `on_registration` is told whether the kubelet
/// accepted the agent.
pub async fn serve(
    kubelet_dir: &Path,
    plugin: impl DraPlugin,
    on_registration: impl Fn(Result<()>) + Send + Sync + 'static,
) -> Result<()> {
    let socket = SocketFile(paths::plugin_socket(kubelet_dir));
    // An agent that was killed leaves its socket behind.
    files::remove(&socket.0)?;
    let listener = UnixListener::bind(&socket.0)
        .with_context(|| format!("cannot listen on {}; is that the kubelet's folder?", socket.0.display()))?;
    let routes = Routes::new(RegistrationServer::new(Registrar { on_registration }))
        .add_service(DraPluginServer::new(plugin));
    Ok(axum::serve(listener, routes.into_axum_router()).await?)
}
