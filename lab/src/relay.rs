//! Carries TCP connections from one lab to a server in another, and counts their bytes.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use socket2::Socket;

use crate::{Host, Probe};

/// Accepts connections until it is dropped.
pub struct Relay {
    listener: Arc<Socket>,
    bytes: Arc<AtomicU64>,
}

impl Relay {
    /// Listens on `host` at the address that `onward` connects to.
    pub fn new(host: &Host, onward: Probe) -> Self {
        let listen = || {
            let socket = onward.protocol.socket(host, onward.target)?;
            socket.bind(&onward.target.into())?;
            socket.listen(128)?;
            io::Result::Ok(Arc::new(socket))
        };
        let relay = Self { listener: listen().expect("the relay listens"), bytes: Arc::default() };
        let (listener, bytes) = (relay.listener.clone(), relay.bytes.clone());
        thread::spawn(move || {
            while let Ok((near, _)) = listener.accept() {
                let Ok(far) = onward.connect() else { continue };
                let (near, far) = (Arc::new(near), Arc::new(far.socket));
                for (from, to) in [(near.clone(), far.clone()), (far, near)] {
                    let bytes = bytes.clone();
                    thread::spawn(move || {
                        let _ = carry(&from, &to, &bytes);
                        let _ = to.shutdown(Shutdown::Both);
                    });
                }
            }
        });
        relay
    }

    /// The bytes carried so far, in both directions.
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        let _ = self.listener.shutdown(Shutdown::Both);
    }
}

fn carry(mut from: &Socket, mut to: &Socket, bytes: &AtomicU64) -> io::Result<()> {
    from.set_read_timeout(None)?;
    to.set_write_timeout(None)?;
    to.set_tcp_nodelay(true)?;
    let mut buffer = vec![0; 1 << 16];
    loop {
        let length = from.read(&mut buffer)?;
        if length == 0 {
            return Ok(());
        }
        bytes.fetch_add(length as u64, Ordering::Relaxed);
        to.write_all(&buffer[..length])?;
    }
}
