//! Servers that say who they are and whom they saw.
//!
//! A request is the line `SENT WANTED`, then `SENT` bytes of a fixed pattern. The answer is the line
//! `NAME PEER`, then `WANTED` bytes of it. A stream also answers an HTTP `GET`, for people with curl.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::thread::{self, JoinHandle};

use socket2::Socket;

use crate::{Host, Protocol};

/// Its period is prime, so that a block out of place shows.
static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| (0..251).collect::<Vec<u8>>().repeat(260));

pub(crate) const LARGEST_DATAGRAM: usize = 1 << 16;

/// Writes a line and `length` bytes of the pattern; in one write if they fit a datagram.
pub(crate) fn write_message(mut to: impl Write, line: &str, length: usize) -> io::Result<()> {
    let block = |start: usize| &PATTERN[..PATTERN.len().min(length - start)];
    to.write_all(&[line.as_bytes(), b"\n", block(0)].concat())?;
    (PATTERN.len()..length).step_by(PATTERN.len()).try_for_each(|start| to.write_all(block(start)))
}

/// The bytes of a request with `sent` bytes of padding, which asks for `wanted` bytes of it.
pub fn request(sent: usize, wanted: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    write_message(&mut bytes, &format!("{sent} {wanted}"), sent).expect("a vector takes bytes");
    bytes
}

/// Reads a line, and gives its two words.
pub(crate) fn read_line(mut from: impl BufRead) -> io::Result<(String, String)> {
    let mut line = String::new();
    if from.read_line(&mut line)? == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let (first, second) = line.trim_end().split_once(' ').ok_or(io::ErrorKind::InvalidData)?;
    Ok((first.to_owned(), second.to_owned()))
}

pub(crate) fn read_pattern(mut from: impl Read, length: usize) -> io::Result<()> {
    let mut buffer = vec![0; length.min(PATTERN.len())];
    for start in (0..length).step_by(PATTERN.len()) {
        let block = &mut buffer[..PATTERN.len().min(length - start)];
        from.read_exact(block)?;
        if *block != PATTERN[..block.len()] {
            return Err(io::ErrorKind::InvalidData.into());
        }
    }
    Ok(())
}

/// Serves until it is dropped, which also ends its connections.
pub struct Server {
    state: Arc<State>,
    thread: Option<JoinHandle<()>>,
}

struct State {
    name: String,
    socket: Socket,
    stopped: AtomicBool,
    connections: Mutex<Vec<Weak<Socket>>>,
}

impl Host {
    /// Starts an echo server that answers as `name`.
    pub fn serve(&self, name: &str, protocol: Protocol, address: SocketAddr) -> Server {
        let listen = || {
            let socket = protocol.socket(self, address)?;
            socket.set_reuse_address(true)?;
            socket.bind(&address.into())?;
            if protocol != Protocol::Udp {
                socket.listen(4096)?;
            }
            io::Result::Ok(socket)
        };
        let socket = listen().unwrap_or_else(|error| {
            panic!("{} cannot serve {protocol:?} on {address}: {error}", self.name)
        });
        Server::on(name, protocol, socket)
    }
}

impl Server {
    /// Serves on a socket that is already bound and, if it is a stream's, listening.
    pub fn on(name: &str, protocol: Protocol, socket: Socket) -> Self {
        let state = Arc::new(State {
            name: name.to_owned(),
            socket,
            stopped: AtomicBool::new(false),
            connections: Mutex::default(),
        });
        let shared = state.clone();
        let thread = thread::spawn(move || match protocol {
            Protocol::Udp => shared.serve_datagrams(),
            Protocol::Tcp | Protocol::Sctp => shared.serve_streams(protocol),
        });
        Self { state, thread: Some(thread) }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.state.stopped.store(true, Ordering::SeqCst);
        // This wakes the thread, even where it reports that a UDP socket is not connected.
        let _ = self.state.socket.shutdown(Shutdown::Both);
        let _ = self.thread.take().map(JoinHandle::join);
        let connections = self.state.connections.lock().expect("no server thread panics");
        for connection in connections.iter().filter_map(Weak::upgrade) {
            let _ = connection.shutdown(Shutdown::Both);
        }
    }
}

impl State {
    fn serve_datagrams(&self) {
        let mut buffer = vec![0; LARGEST_DATAGRAM];
        while !self.stopped.load(Ordering::SeqCst) {
            let _ = self.serve_datagram(&mut buffer);
        }
    }

    fn serve_datagram(&self, buffer: &mut [u8]) -> io::Result<()> {
        let sender = self.socket.peek_sender()?;
        let peer = sender.as_socket().ok_or(io::ErrorKind::NotConnected)?;
        let length = (&self.socket).read(buffer)?;
        let (mut request, mut reply) = (&buffer[..length], Vec::new());
        answer(&self.name, peer, read_line(&mut request)?, request, &mut reply)?;
        self.socket.send_to(&reply, &sender).map(drop)
    }

    fn serve_streams(&self, protocol: Protocol) {
        if protocol == Protocol::Sctp {
            // Shutting an SCTP listener down does not wake it.
            let _ = self.socket.set_read_timeout(Some(std::time::Duration::from_millis(200)));
        }
        while !self.stopped.load(Ordering::SeqCst) {
            let Ok((connection, peer)) = self.socket.accept() else { continue };
            let (connection, name) = (Arc::new(connection), self.name.clone());
            let mut connections = self.connections.lock().expect("no server thread panics");
            connections.retain(|connection| connection.strong_count() > 0);
            connections.push(Arc::downgrade(&connection));
            let peer = peer.as_socket().expect("an IP socket has IP peers");
            thread::spawn(move || serve_stream(&name, peer, &connection));
        }
    }
}

fn serve_stream(name: &str, peer: SocketAddr, mut stream: &Socket) -> io::Result<()> {
    stream.set_read_timeout(None)?;
    let mut reader = BufReader::new(stream);
    loop {
        let line = read_line(&mut reader)?;
        if line.0 == "GET" {
            reader.lines().map_while(Result::ok).find(String::is_empty);
            let client = peer.ip().to_canonical();
            let page = format!("HTTP/1.0 200 OK\r\n\r\n{name} saw a request from {client}\n");
            return stream.write_all(page.as_bytes());
        }
        answer(name, peer, line, &mut reader, stream)?;
    }
}

fn answer(
    name: &str,
    peer: SocketAddr,
    (sent, wanted): (String, String),
    request: impl Read,
    reply: impl Write,
) -> io::Result<()> {
    let number = |word: String| word.parse().map_err(io::Error::other);
    read_pattern(request, number(sent)?)?;
    let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
    write_message(reply, &format!("{name} {peer}"), number(wanted)?)
}
