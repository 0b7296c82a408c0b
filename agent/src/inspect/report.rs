//! One archive of what the other commands say, for a bug report.
//!
//! It is made of their output alone: no file of the node, and no environment, goes into it.

use std::ffi::OsString;
use std::fmt::Write as _;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::bufread::DeflateDecoder;
use flate2::write::{DeflateEncoder, GzEncoder};
use jiff::Timestamp;
use weir_abi::diagnosis::AgentState;

use crate::config::ProbeAddress;
use crate::dataplane::agent_state;
use crate::host::Snapshot;
use crate::http;

const LONGEST_PART: u64 = 32 << 20;
const LONGEST_ERRORS: u64 = 64 << 10;

/// What the index says of each file, by the start of its name.
const CONTENTS: [(&str, &str); 9] = [
    ("status", "What is wrong, and the hooks, maps and counters. Start here."),
    ("preflight", "The kernel, the devices and the firewall, as weir finds them."),
    ("services", "What is programmed."),
    ("flows", "The live flows."),
    ("drops", "A second of dropped packets."),
    ("verify", "Where the maps differ from the cluster."),
    ("explain", "What happens to the traffic that was asked about."),
    ("metrics", "One scrape."),
    ("network", "The node's devices, addresses and routes."),
];

/// A run of this program whose output becomes a file.
pub struct Part {
    pub file: String,
    pub arguments: Vec<OsString>,
}

pub struct Report<W: Write> {
    archive: tar::Builder<GzEncoder<W>>,
    folder: String,
    time: Timestamp,
    /// What each file holds, and how its making ended.
    index: String,
    /// They wait for the index, which comes first.
    files: Vec<(String, Spool)>,
}

impl<W: Write> Report<W> {
    pub fn new(to: W, folder: String, time: Timestamp) -> Self {
        let archive = tar::Builder::new(GzEncoder::new(to, Compression::default()));
        let index = format!("weir {}, {time:.0}\n\n", env!("CARGO_PKG_VERSION"));
        Self { archive, folder, time, index, files: Vec::new() }
    }

    pub(crate) fn name_agent(&mut self, state: &AgentState) -> Result<()> {
        let flags = agent_state::flags(state).join(" ".as_ref());
        let node = agent_state::node(state).unwrap_or_default();
        Ok(writeln!(self.index, "Node {node}: weir run {}\n", flags.display())?)
    }

    /// A command that fails, hangs or says too much still leaves what it said, and a note.
    pub fn add_part(&mut self, part: &Part, patience: Duration) -> Result<()> {
        let (output, note) = run(&part.arguments, patience)
            .unwrap_or_else(|error| (Spool::default(), format!("could not be run: {error}")));
        self.add_spool(&part.file, output, &note)
    }

    pub fn add_metrics(&mut self, address: SocketAddr) -> Result<()> {
        match http::get(&ProbeAddress::Tcp(address), "/metrics") {
            Ok((_, text)) if text.contains("kubeproxy_") && !text.contains("weir_build_info") => {
                self.add("metrics.txt", &text, &format!("kube-proxy's, which holds {address}"))
            }
            Ok((status, text)) => self.add("metrics.txt", &text, &format!("HTTP status {status}")),
            Err(error) => self.add("metrics.txt", "", &format!("no answer on {address}: {error}")),
        }
    }

    pub fn add_network(&mut self) -> Result<()> {
        match Snapshot::read() {
            Ok(host) => self.add("network.txt", &format!("{host:#?}\n"), "read over netlink"),
            Err(error) => self.add("network.txt", "", &format!("cannot be read: {error}")),
        }
    }

    /// Returns the index, which is in the archive too.
    pub fn finish(mut self) -> Result<String> {
        let index = without_passwords(&self.index);
        self.append("index.txt", index.len() as u64, index.as_bytes())?;
        for (file, spool) in std::mem::take(&mut self.files) {
            self.append(&file, spool.length, DeflateDecoder::new(&spool.compressed[..]))?;
        }
        let finished = self.archive.into_inner().and_then(GzEncoder::finish);
        finished.and_then(|mut to| to.flush()).context("cannot write the archive")?;
        Ok(index)
    }

    fn add(&mut self, file: &str, text: &str, note: &str) -> Result<()> {
        self.add_spool(file, Spool::of(text.as_bytes())?, note)
    }

    fn add_spool(&mut self, file: &str, spool: Spool, note: &str) -> Result<()> {
        writeln!(self.index, "{file}: {note}")?;
        let kind = file.split(['.', '-']).next().unwrap_or(file);
        if let Some((_, contents)) = CONTENTS.iter().find(|(known, _)| *known == kind) {
            writeln!(self.index, "    {contents}")?;
        }
        if spool.length != 0 {
            self.files.push((file.into(), spool));
        }
        Ok(())
    }

    fn append(&mut self, file: &str, length: u64, text: impl Read) -> Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_size(length);
        header.set_mode(0o600);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(self.time.as_second().unsigned_abs());
        let path = format!("{}/{file}", self.folder);
        self.archive.append_data(&mut header, path, text).context("cannot write the archive")
    }
}

/// Text without its passwords. tar needs a file's length first, and a pod has no disk to wait on,
/// so it waits in memory, compressed.
#[derive(Default)]
struct Spool {
    compressed: Vec<u8>,
    length: u64,
    is_cut: bool,
}

impl Spool {
    /// Stops reading at the limit, which closes a pipe and so ends its command.
    fn of(text: impl Read) -> io::Result<Self> {
        let mut text = BufReader::new(text.take(LONGEST_PART));
        let mut encoder = DeflateEncoder::new(Vec::new(), Compression::default());
        // What came before a failure is still worth having.
        let mut line = Vec::new();
        while text.read_until(b'\n', &mut line).is_ok_and(|length| length != 0) {
            encoder.write_all(without_passwords(&String::from_utf8_lossy(&line)).as_bytes())?;
            line.clear();
        }
        encoder.try_finish()?;
        let (length, is_cut) = (encoder.total_in(), text.get_ref().limit() == 0);
        Ok(Self { compressed: encoder.finish()?, length, is_cut })
    }
}

/// Returns its output, and how it ended.
fn run(arguments: &[OsString], patience: Duration) -> io::Result<(Spool, String)> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn()?;
    let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
    let (done, finished) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let errors = scope.spawn(|| read_errors(stderr));
        let output = scope.spawn(move || {
            let _done = done;
            stdout.map_or_else(|| Ok(Spool::default()), Spool::of)
        });
        let ending = ending(&mut child, finished.recv_timeout(patience))?;
        let output = output.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        let errors = errors.join().unwrap_or_default();
        let cut = if output.is_cut { "cut short; " } else { "" };
        let errors = String::from_utf8_lossy(&errors);
        let note = [format!("{cut}{ending}")].into_iter().chain(errors.lines().map(Into::into));
        Ok((output, note.collect::<Vec<_>>().join("\n    ")))
    })
}

fn ending(child: &mut Child, waited: Result<(), mpsc::RecvTimeoutError>) -> io::Result<String> {
    if waited == Err(mpsc::RecvTimeoutError::Timeout) {
        child.kill()?;
        return child.wait().map(|_| "stopped, as it took too long".into());
    }
    child.wait().map(|status| status.to_string())
}

/// Closes the pipe at the limit, which ends the command.
fn read_errors(pipe: Option<impl Read>) -> Vec<u8> {
    let mut bytes = Vec::new();
    // What came before a failure is still worth having.
    let _ = pipe.map(|pipe| pipe.take(LONGEST_ERRORS).read_to_end(&mut bytes));
    bytes
}

/// An error may quote the URL of an API server or a proxy, which may hold a password.
fn without_passwords(text: &str) -> String {
    let mut pieces = text.split("://");
    let mut clean = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let authority =
            piece.split(|c: char| c == '/' || c.is_whitespace()).next().unwrap_or(piece);
        clean.push_str("://");
        clean.push_str(authority.rfind('@').map_or(piece, |at| &piece[at + 1..]));
    }
    clean
}

#[cfg(test)]
mod tests {
    #[test]
    fn urls_lose_their_user_and_password() {
        let text = "GET https://me:p@ss@api:6443/a@b failed, via http://proxy for me@example";
        let clean = "GET https://api:6443/a@b failed, via http://proxy for me@example";
        assert_eq!(super::without_passwords(text), clean);
    }
}
