//! A pod that serves one slow download, and logs who asked for it.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::mpsc::{self, Sender, TryRecvError};
use std::time::Duration;
use std::{fs, io, thread};

use anyhow::Result;
use weir_lab::{Family, Host};

const BLOCK: [u8; 10_000] = [b'.'; 10_000];
const BLOCKS: usize = 2000;
pub const BYTES: usize = BLOCK.len() * BLOCKS;

/// The download trickles until the sender is dropped, and then ends at full speed.
pub fn serve(pod: &Host, port: u16, log: PathBuf) -> Result<Sender<()>> {
    let listener = pod.enter(|| TcpListener::bind(pod.at(Family::V4, port)))?;
    let (brake, is_held) = mpsc::channel();
    thread::spawn(move || -> io::Result<()> {
        let (mut stream, client) = listener.accept()?;
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        fs::write(
            log,
            format!("{} \"{}\"\n", client.ip(), head.first().map_or("", String::as_str)),
        )?;
        write!(stream, "HTTP/1.0 200 OK\r\nContent-Length: {BYTES}\r\n\r\n")?;
        for _ in 0..BLOCKS {
            stream.write_all(&BLOCK)?;
            if is_held.try_recv() == Err(TryRecvError::Empty) {
                thread::sleep(Duration::from_millis(20));
            }
        }
        Ok(())
    });
    Ok(brake)
}
