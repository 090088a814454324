//! Stands in for the API server, for tests that need answers which a real one would be slow to store or would refuse.
//!
//! It lists one node and the pods that it was given, in pages. Its watches are silent, and it only records writes.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::{Value, json};

/// Holds a running mock. Its threads never stop, which is harmless because each mock has its own port.
pub struct MockApi {
    port: u16,
    written: Arc<Mutex<String>>,
}

impl MockApi {
    /// Starts a mock that has a node called `node`, and `count` pods. `pod` returns the JSON of each.
    pub fn start(count: usize, pod: impl Fn(usize) -> String + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self { port: listener.local_addr().unwrap().port(), written: Arc::default() };
        let shared = Arc::new((pod, mock.written.clone()));
        thread::spawn(move || {
            for connection in listener.incoming().flatten() {
                let shared = shared.clone();
                thread::spawn(move || answer(connection, count, &shared.0, &shared.1));
            }
        });
        mock
    }

    /// Returns the text of a kubeconfig for the mock.
    pub fn kubeconfig(&self) -> String {
        let cluster =
            json!({ "name": "mock", "cluster": { "server": format!("http://127.0.0.1:{}", self.port) } });
        let context = json!({ "name": "mock", "context": { "cluster": "mock" } });
        json!({ "current-context": "mock", "clusters": [cluster], "contexts": [context] }).to_string()
    }

    /// Returns the bodies of all writes so far.
    pub fn written(&self) -> String {
        self.written.lock().unwrap().clone()
    }
}

/// Answers one request, and closes the connection.
fn answer(
    connection: TcpStream,
    count: usize,
    pod: &impl Fn(usize) -> String,
    written: &Mutex<String>,
) -> io::Result<()> {
    let mut reader = BufReader::new(&connection);
    let head: String = reader
        .by_ref()
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect::<Vec<_>>()
        .join(" ");
    let number = |name: &str| head.split_once(name)?.1.split([' ', '&']).next()?.parse::<usize>().ok();
    let mut body = String::new();
    reader.by_ref().take(number("content-length: ").unwrap_or(0) as u64).read_to_string(&mut body)?;

    let list = |items: String, next: Value| {
        format!(r#"{{"metadata":{},"items":[{items}]}}"#, json!({ "resourceVersion": "1", "continue": next }))
    };
    if head.contains("watch=true") {
        return reader.read_line(&mut body).map(drop);
    } else if head.starts_with("GET /api/v1/pods") {
        let first = number("continue=").unwrap_or(0);
        let end = count.min(first + number("limit=").unwrap_or(count));
        body = list(
            Vec::from_iter((first..end).map(pod)).join(","),
            json!((end < count).then(|| end.to_string())),
        );
    } else if head.starts_with("GET") {
        body = list(json!({ "metadata": { "name": "node" } }).to_string(), Value::Null);
    } else {
        written.lock().unwrap().push_str(&body);
    }
    write!(
        &connection,
        "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
}
