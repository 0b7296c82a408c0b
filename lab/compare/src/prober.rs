//! One lab's clients and backends, all on one thread.
//!
//! The kernel carries a packet through the lab while its sender waits. So patience can be counted
//! in turns of that thread, and a busy machine does not make an answer look lost.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::time::sleep;
use weir_lab::addresses::OTHER_CLIENT;
use weir_lab::{Failure, Family, Host, Lab, Protocol, scaled};

use super::question::{Client, Frontend, Outcome, Question};

/// The backends answer here with their name and the address that they saw.
pub const BACKEND_PORTS: [u16; 2] = [8081, 9091];
const TURN: Duration = Duration::from_millis(15);
/// A node's sockets come from another process, and each request for some is a wait.
const STOCK: usize = 48;

pub struct Prober<'a> {
    lab: &'a Lab,
    stock: RefCell<HashMap<(Client, Protocol, Family), Vec<Socket>>>,
}

impl<'a> Prober<'a> {
    /// Starts the backends on the current runtime.
    pub fn new(lab: &'a Lab) -> Self {
        for host in [&lab.a1, &lab.a2, &lab.b1, &lab.b2, &lab.n1, &lab.n2] {
            serve(host).unwrap_or_else(|error| panic!("{} cannot serve: {error}", host.name));
        }
        Self { lab, stock: RefCell::default() }
    }

    /// Opens one new flow to `target`, and waits for `turns` turns.
    pub async fn ask(&self, question: Question, target: SocketAddr, turns: u32) -> Outcome {
        // The proxy's own process answers a health check.
        let turns = if question.frontend == Frontend::HealthCheck { 10 * turns } else { turns };
        let patience = async {
            for _ in 0..turns {
                sleep(scaled(TURN)).await;
            }
        };
        let reply = tokio::select! {
            biased;
            reply = self.exchange(question, target) => reply.map_err(Failure::from),
            () = patience => Err(Failure::Dropped),
        };
        match reply.and_then(|text| parse(&text).ok_or(Failure::Corrupt)) {
            Ok(outcome) => outcome,
            Err(Failure::Refused) => Outcome::Refused,
            // What is not served circles between node and router, and may or may not be reported.
            Err(Failure::Dropped | Failure::Unreachable) => Outcome::Silence,
            Err(other) => Outcome::Failed(other),
        }
    }

    async fn exchange(&self, question: Question, target: SocketAddr) -> io::Result<String> {
        let socket = self.socket(question, target);
        socket.set_nonblocking(true)?;
        if question.client == Client::Stranger {
            socket.bind(&OTHER_CLIENT.at(question.family, 0).into())?;
        }
        if question.protocol == Protocol::Udp {
            socket.connect(&target.into())?;
            socket.send(b"?")?;
            let mut reply = [0; 128];
            let length = UdpSocket::from_std(socket.into())?.recv(&mut reply).await?;
            return Ok(String::from_utf8_lossy(&reply[..length]).into_owned());
        }
        let mut stream = connect(socket, target).await?;
        if question.frontend == Frontend::HealthCheck {
            stream.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").await?;
        }
        let mut reply = String::new();
        stream.read_to_string(&mut reply).await?;
        Ok(reply)
    }

    fn socket(&self, question: Question, target: SocketAddr) -> Socket {
        let Question { client, protocol, family, .. } = question;
        let mut stock = self.stock.borrow_mut();
        let sockets = stock.entry((client, protocol, family)).or_default();
        if sockets.is_empty() {
            let kind = if protocol == Protocol::Udp { Type::DGRAM } else { Type::STREAM };
            let made = client.host(self.lab).sockets(Domain::for_address(target), kind, STOCK);
            *sockets = made.expect("sockets can be made");
        }
        sockets.pop().expect("the stock was filled")
    }
}

/// An IPv6 refusal that arrives while `connect` still holds the socket wakes nobody. Left unread,
/// it would show only with the next SYN, a second later.
async fn connect(socket: Socket, target: SocketAddr) -> io::Result<TcpStream> {
    if let Err(error) = socket.connect(&target.into())
        && error.raw_os_error() != Some(libc::EINPROGRESS)
    {
        return Err(error);
    }
    socket.take_error()?.map_or(Ok(()), Err)?;
    let stream = TcpStream::from_std(socket.into())?;
    stream.writable().await?;
    stream.take_error()?.map_or(Ok(stream), Err)
}

fn parse(reply: &str) -> Option<Outcome> {
    if let Some((head, body)) = reply.split_once("\r\n\r\n") {
        return Some(Outcome::Page(head.split(' ').nth(1)?.parse().ok()?, body.to_owned()));
    }
    let (by, source) = reply.split_once(' ')?;
    Some(Outcome::Answer { by: by.to_owned(), source: source.parse().ok()? })
}

fn serve(host: &Host) -> io::Result<()> {
    let addresses = BACKEND_PORTS.map(|port| Family::ALL.map(|family| host.at(family, port)));
    let bind = |&address: &SocketAddr| {
        let listener = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        listener.bind(&address.into())?;
        listener.listen(1024)?;
        let socket = std::net::UdpSocket::bind(address)?;
        socket.set_nonblocking(true)?;
        io::Result::Ok((address.port(), listener, socket))
    };
    let bound: io::Result<Vec<_>> = host.enter(|| addresses.iter().flatten().map(bind).collect());
    for (port, listener, socket) in bound? {
        let name = if port == BACKEND_PORTS[0] {
            host.name.clone()
        } else {
            format!("{}:{port}", host.name)
        };
        let greet = move |peer: SocketAddr| format!("{name} {}", peer.ip());
        tokio::spawn(serve_streams(TcpListener::from_std(listener.into())?, greet.clone()));
        tokio::spawn(serve_datagrams(UdpSocket::from_std(socket)?, greet));
    }
    Ok(())
}

async fn serve_streams(listener: TcpListener, greet: impl Fn(SocketAddr) -> String) {
    loop {
        if let Ok((mut stream, peer)) = listener.accept().await {
            let _ = stream.write_all(greet(peer).as_bytes()).await;
        }
    }
}

async fn serve_datagrams(socket: UdpSocket, greet: impl Fn(SocketAddr) -> String) {
    loop {
        if let Ok((_, peer)) = socket.recv_from(&mut [0]).await {
            let _ = socket.send_to(greet(peer).as_bytes(), peer).await;
        }
    }
}
