//! Stands in for the API server in this crate's tests. It opens no socket: the client hands each request to
//! the test, which supplies the answer.

use std::convert::Infallible;
use std::time::Duration;

use http::{Request, Response};
use kube::Client;
use kube::client::Body;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

/// Holds the requests that the client has made and the test has not yet answered.
pub struct FakeServer(mpsc::UnboundedReceiver<(Request<Body>, oneshot::Sender<String>)>);

/// Records what the client sent.
pub struct Received {
    pub uri: String,
    pub body: Value,
}

impl FakeServer {
    /// Returns a client and the server that receives its requests.
    pub fn start() -> (Client, Self) {
        let (requests, queue) = mpsc::unbounded_channel();
        let service = tower::service_fn(move |request| {
            let (reply, answer) = oneshot::channel();
            let _ = requests.send((request, reply));
            async {
                let text: String = answer.await.unwrap_or_default();
                Ok::<_, Infallible>(Response::new(Body::from(text.into_bytes())))
            }
        });
        (Client::new(service, "default"), Self(queue))
    }

    /// Answers the next request with `body`, and returns that request.
    pub async fn answer(&mut self, body: Value) -> Received {
        let next = tokio::time::timeout(Duration::from_secs(30), self.0.recv());
        let (request, reply) = next.await.expect("the client made no request").unwrap();
        reply.send(format!("{body}\n")).unwrap();
        let uri = request.uri().to_string();
        let sent = request.into_body().collect_bytes().await.unwrap();
        Received { uri, body: serde_json::from_slice(&sent).unwrap_or_default() }
    }

    /// Answers the next request with one page of a list. An empty `next_page` ends the list.
    pub async fn answer_list(&mut self, items: &[Value], next_page: &str) -> Received {
        let metadata = json!({ "resourceVersion": "1", "continue": next_page });
        self.answer(json!({ "metadata": metadata, "items": items })).await
    }

    /// Answers the next request with a watch that has one event, such as `MODIFIED`.
    pub async fn answer_watch(&mut self, kind: &str, object: Value) {
        self.answer(json!({ "type": kind, "object": object })).await;
    }
}

/// Returns a pod in the namespace `team`.
pub fn pod(name: &str, phase: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": { "namespace": "team", "name": name, "resourceVersion": "2" },
        "status": { "phase": phase },
    })
}
