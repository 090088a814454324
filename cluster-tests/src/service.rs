//! Plays kube-proxy for the webhook's Service: each connection goes to the next of its ready pods.

use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

/// Forwards a Service's connections. Its thread never stops, which is harmless because each cluster's Service
/// has a different address.
pub struct Service {
    /// The ports of the ready pods.
    pub endpoints: Arc<Mutex<Vec<u16>>>,
}

impl Service {
    /// Listens on port 443 of the Service's cluster IP, which is a loopback address.
    pub fn listen(cluster_ip: &str) -> Self {
        let (listener, endpoints) =
            (TcpListener::bind((cluster_ip, 443)).unwrap(), Arc::<Mutex<Vec<u16>>>::default());
        let ready = endpoints.clone();
        thread::spawn(move || {
            for (count, client) in listener.incoming().flatten().enumerate() {
                let ports = ready.lock().unwrap().clone();
                let server = ports
                    .get(count % ports.len().max(1))
                    .map(|&port| TcpStream::connect(("127.0.0.1", port)));
                if let Some(Ok(server)) = server {
                    relay(client.try_clone().unwrap(), server.try_clone().unwrap());
                    relay(server, client);
                }
            }
        });
        Self { endpoints }
    }
}

/// Copies one direction of a connection on a new thread, until that direction is closed.
fn relay(mut from: TcpStream, mut to: TcpStream) {
    thread::spawn(move || {
        let _ = to.set_nodelay(true);
        let _ = std::io::copy(&mut from, &mut to);
        let _ = to.shutdown(Shutdown::Write);
    });
}
