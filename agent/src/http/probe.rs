//! The socket on which the kubelet asks after this very process, and a client for it.
//!
//! The node's ports cannot do that: kube-proxy or the previous agent may be the one that answers.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, UnixListener};

use super::answer::Port;
use super::connections::{PROBE_CONNECTIONS, Pool};
use super::listeners::bind_node_port;
use super::state::Shared;
use crate::config::ProbeAddress;

const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
const LONGEST_ANSWER: u64 = 16 << 20;

pub(super) enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl Listener {
    pub fn bind(address: &ProbeAddress) -> io::Result<Self> {
        match address {
            ProbeAddress::Tcp(address) => {
                TcpListener::from_std(bind_node_port(*address)?).map(Self::Tcp)
            }
            ProbeAddress::Unix(path) => {
                if is_abandoned_socket(path) {
                    fs::remove_file(path)?;
                }
                UnixListener::bind(path).map(Self::Unix)
            }
        }
    }

    pub async fn serve(self, shared: Arc<Shared>) {
        let pool = Pool::new(&shared, PROBE_CONNECTIONS);
        loop {
            match &self {
                Self::Tcp(listener) => pool.admit(listener.accept().await, Port::Probe).await,
                Self::Unix(listener) => pool.admit(listener.accept().await, Port::Probe).await,
            }
        }
    }
}

fn is_abandoned_socket(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket())
        && UnixStream::connect(path).is_err_and(|e| e.kind() == io::ErrorKind::ConnectionRefused)
}

/// Fetches `path` from a server on this node, and returns the status and the body.
pub fn get(address: &ProbeAddress, path: &str) -> io::Result<(u16, String)> {
    match address {
        ProbeAddress::Tcp(address) => {
            let stream = TcpStream::connect_timeout(address, CLIENT_TIMEOUT)?;
            stream.set_read_timeout(Some(CLIENT_TIMEOUT))?;
            exchange(stream, path)
        }
        ProbeAddress::Unix(socket) => {
            let stream = UnixStream::connect(socket)?;
            stream.set_read_timeout(Some(CLIENT_TIMEOUT))?;
            exchange(stream, path)
        }
    }
}

/// kube-proxy's metrics, if it is the one that answers on the port that it shares with weir.
pub(crate) fn kube_proxys_metrics(mut address: SocketAddr) -> Option<String> {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let (_, text) = get(&ProbeAddress::Tcp(address), "/metrics").ok()?;
    (text.contains("kubeproxy_") && !text.contains("weir_build_info")).then_some(text)
}

fn exchange(mut stream: impl Read + Write, path: &str) -> io::Result<(u16, String)> {
    // In HTTP/1.0 the body is never chunked, and ends with the connection.
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n").as_bytes())?;
    let answer = io::read_to_string(stream.take(LONGEST_ANSWER))?;
    let parsed = answer
        .split_once("\r\n\r\n")
        .and_then(|(head, body)| Some((head.split(' ').nth(1)?.parse().ok()?, body.to_owned())));
    parsed.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "the answer is not HTTP"))
}
