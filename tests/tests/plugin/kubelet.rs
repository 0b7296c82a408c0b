//! The one thing of a kubelet that the plugin needs: `exec`, in Kubernetes' WebSocket protocol.
//!
//! As with a real container runtime, a process is not signalled when its client goes away, and its
//! output is still read.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::{net, thread};

use anyhow::Result;
use futures_util::{SinkExt, Stream, StreamExt};
use serde_json::json;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_tungstenite::tungstenite::handshake::server::{Request, Response};
use tokio_tungstenite::tungstenite::{self, Message};

/// Has the API server pass each WebSocket on as it is, where it would translate it to SPDY.
pub const API_SERVER_FLAG: &str = "--feature-gates=TranslateStreamCloseWebsocketRequests=false";

// Each message starts with its channel.
const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;

/// Makes the process for a command line. It may block.
type Runtime = Arc<dyn Fn(&[String]) -> Command + Send + Sync>;
type Outbox = mpsc::Sender<Vec<u8>>;

/// Serves until it is dropped.
pub struct Kubelet {
    _running: oneshot::Sender<()>,
}

impl Kubelet {
    /// `credentials` is a folder with `server.crt` and `server.key`.
    pub fn start(
        listener: net::TcpListener,
        credentials: &Path,
        runtime: impl Fn(&[String]) -> Command + Send + Sync + 'static,
    ) -> Self {
        let certificate = CertificateDer::from_pem_file(credentials.join("server.crt")).unwrap();
        let key = PrivateKeyDer::from_pem_file(credentials.join("server.key")).unwrap();
        #[expect(deprecated, reason = "kube brings this provider, and the lab needs no stronger")]
        let config = ServerConfig::builder_with_provider(ring::default_provider().into());
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let tls =
            TlsAcceptor::from(Arc::new(config.with_single_cert(vec![certificate], key).unwrap()));
        let runtime: Runtime = Arc::new(runtime);
        let (running, mut dropped) = oneshot::channel();
        listener.set_nonblocking(true).unwrap();
        let serve = async move {
            let listener = TcpListener::from_std(listener).unwrap();
            loop {
                tokio::select! {
                    Ok((stream, _)) = listener.accept() => {
                        let exec = exec(stream, tls.clone(), runtime.clone());
                        tokio::spawn(async { exec.await.inspect_err(|it| eprintln!("kubelet: {it:#}")) });
                    }
                    _ = &mut dropped => return,
                }
            }
        };
        let tokio = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        thread::spawn(move || tokio.block_on(serve));
        Self { _running: running }
    }
}

async fn exec(stream: TcpStream, tls: TlsAcceptor, runtime: Runtime) -> Result<()> {
    let mut query = Vec::new();
    let greet = |request: &Request, mut response: Response| {
        let text = request.uri().query().unwrap_or_default();
        query.extend(form_urlencoded::parse(text.as_bytes()).into_owned());
        response
            .headers_mut()
            .insert("sec-websocket-protocol", "v5.channel.k8s.io".parse().unwrap());
        Ok(response)
    };
    let socket = tokio_tungstenite::accept_hdr_async(tls.accept(stream).await?, greet).await?;
    let has_tty = query.iter().any(|(name, _)| name == "tty");
    let words: Vec<_> = query.into_iter().filter(|it| it.0 == "command").map(|it| it.1).collect();
    let command = tokio::task::spawn_blocking(move || runtime(&words)).await?;

    let (mut to_client, mut from_client) = socket.split();
    let (outbox, mut pending) = mpsc::channel(16);
    let run = async {
        let status = if has_tty {
            run_on_terminal(command, &mut from_client, &outbox).await?
        } else {
            run_on_pipes(command, &outbox).await?
        };
        outbox.send([&[STATUS], verdict(status).as_bytes()].concat()).await?;
        drop(outbox);
        anyhow::Ok(())
    };
    let deliver = async {
        while let Some(message) = pending.recv().await {
            _ = to_client.send(Message::binary(message)).await;
        }
        let normal = tungstenite::protocol::frame::coding::CloseCode::Normal;
        let frame = tungstenite::protocol::CloseFrame { code: normal, reason: "".into() };
        _ = to_client.send(Message::Close(Some(frame))).await;
        Ok(())
    };
    tokio::try_join!(run, deliver)?;
    // Closing with input unread would reset the connection, and lose the last of the output.
    while let Some(Ok(_)) = from_client.next().await {}
    Ok(())
}

async fn run_on_pipes(command: Command, outbox: &Outbox) -> Result<ExitStatus> {
    let mut command = tokio::process::Command::from(command);
    let mut child =
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let (stdout, stderr) = (child.stdout.take().unwrap(), child.stderr.take().unwrap());
    tokio::join!(copy(stdout, STDOUT, outbox), copy(stderr, STDERR, outbox));
    Ok(child.wait().await?)
}

async fn run_on_terminal(
    command: Command,
    from_client: &mut (impl Stream<Item = tungstenite::Result<Message>> + Unpin),
    outbox: &Outbox,
) -> Result<ExitStatus> {
    let (mut terminal, device) = pty_process::open()?;
    let mut child =
        pty_process::Command::from(tokio::process::Command::from(command)).spawn(device)?;
    let (screen, mut keyboard) = terminal.split();
    let type_input = async {
        while let Some(Ok(message)) = from_client.next().await {
            if let [STDIN, keys @ ..] = &message.into_data()[..] {
                _ = keyboard.write_all(keys).await;
            }
        }
        std::future::pending::<()>().await;
    };
    tokio::select! {
        () = copy(screen, STDOUT, outbox) => {}
        () = type_input => {}
    }
    Ok(child.wait().await?)
}

async fn copy(mut from: impl AsyncRead + Unpin, channel: u8, outbox: &Outbox) {
    let mut buffer = vec![channel; 8192];
    while let Ok(length @ 1..) = from.read(&mut buffer[1..]).await {
        _ = outbox.send(buffer[..=length].to_vec()).await;
    }
}

fn verdict(status: ExitStatus) -> String {
    match status.code().or(status.signal().map(|signal| 128 + signal)).unwrap() {
        0 => json!({"status": "Success"}),
        code => json!({
            "status": "Failure",
            "reason": "NonZeroExitCode",
            "details": {"causes": [{"reason": "ExitCode", "message": code.to_string()}]},
        }),
    }
    .to_string()
}
