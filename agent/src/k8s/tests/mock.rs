//! An API server whose every answer about Services and Events the test writes by hand.

use std::net::SocketAddr;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;

use super::{DEADLINE, Follower};
use crate::config::ApiSettings;
use crate::k8s::reflector::Timing;
use crate::k8s::{Client, Source};
use crate::model::{Model, Policy};

pub const QUICK: Timing = Timing {
    first_pause: Duration::from_millis(1),
    longest_pause: Duration::from_millis(20),
    patience: DEADLINE,
    steady: DEADLINE,
};

pub struct Mock {
    pub address: SocketAddr,
    requests: mpsc::UnboundedReceiver<Request>,
}

/// Dropping it cuts the connection.
pub struct Request {
    /// The request line and the headers.
    pub head: String,
    pub body: Vec<u8>,
    stream: BufReader<TcpStream>,
}

impl Mock {
    /// Nodes and slices are empty and never change, and ServiceCIDRs are unknown.
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let (sender, requests) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(serve(stream, sender.clone()));
            }
        });
        Self { address, requests }
    }

    pub fn settings(&self) -> ApiSettings {
        ApiSettings { master: Some(format!("http://{}", self.address)), ..ApiSettings::default() }
    }

    pub fn follow(&self, policy: Policy, timing: Timing) -> Follower {
        follow(&Client::new(&self.settings(), None).unwrap(), policy, timing)
    }

    /// The next request, which must contain `expected`.
    pub async fn expect(&mut self, expected: &str) -> Request {
        let request = tokio::time::timeout(DEADLINE, self.requests.recv()).await.unwrap().unwrap();
        assert!(request.head.contains(expected), "expected {expected:?} in {}", request.head);
        request
    }

    pub async fn expect_watch_from(&mut self, version: u32) -> Request {
        let request = self.expect("watch=true&allowWatchBookmarks=true").await;
        assert!(request.head.contains(&format!("resourceVersion={version} ")), "{}", request.head);
        request
    }
}

pub fn follow(client: &Client, policy: Policy, timing: Timing) -> Follower {
    Follower { source: Source::watch_with(client, &policy, timing), model: Model::new(policy) }
}

async fn serve(stream: TcpStream, to_test: mpsc::UnboundedSender<Request>) -> std::io::Result<()> {
    let (mut stream, mut head) = (BufReader::new(stream), String::new());
    while !head.ends_with("\r\n\r\n") {
        if stream.read_line(&mut head).await? == 0 {
            return Ok(());
        }
    }
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
    let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
    stream.read_exact(&mut body).await?;
    let mut request = Request { head, body, stream };
    if request.head.contains("/v1/services") || request.head.starts_with("POST") {
        let _ = to_test.send(request);
    } else if request.head.contains("servicecidrs") {
        request.refuse(404, "").await;
    } else if request.head.contains("watch=true") {
        request.begin().await;
        request.stream.read_to_end(&mut request.body).await?;
    } else {
        request.list(1, &[]).await;
    }
    Ok(())
}

impl Request {
    /// The client may have given up already, so failures are left to show on its side.
    pub async fn write(&mut self, bytes: impl AsRef<[u8]>) {
        let _ = self.stream.write_all(bytes.as_ref()).await;
    }

    /// The body runs to the end of the connection, so HTTP cannot tell when it is cut short.
    pub async fn begin(&mut self) {
        self.write(
            "HTTP/1.1 200 OK\r\ncontent-type: application/json\r\nconnection: close\r\n\r\n",
        )
        .await;
    }

    pub async fn list(mut self, version: u32, items: &[Value]) {
        self.begin().await;
        let list = json!({"metadata": {"resourceVersion": version.to_string()}, "items": items});
        self.write(&list.to_string()).await;
    }

    pub async fn event(&mut self, kind: &str, object: Value) {
        self.write(&format!("{}\n", json!({"type": kind, "object": object}))).await;
    }

    pub async fn refuse(mut self, code: u16, headers: &str) {
        let status = json!({"kind": "Status", "code": code, "message": "not\nnow"});
        self.write(&format!("HTTP/1.1 {code} No\r\n{headers}connection: close\r\n\r\n{status}"))
            .await;
    }
}
