//! One node's trace, from its start to its confirmed end.
//!
//! Killing `kubectl exec` leaves the remote process running, and a node has room for one trace. The
//! only signal that the protocol can carry is a terminal's Ctrl-C, so kubectl gets a pseudo-terminal.

use std::convert::Infallible;
use std::num::NonZeroU64;
use std::process::Stdio;
use std::time::{Duration, Instant};

use pty_process::{ReadPty, WritePty};
use serde_json::{Map, Value};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

use super::printer::Message;
use crate::ask::{read_errors, unstarted, wait};
use crate::cluster::Agent;
use crate::duration;
use crate::kubectl::Kubectl;
use crate::unanswered::{Failure, Reason};

const CTRL_C: &[u8] = b"\x03";
/// A Ctrl-C that comes before the remote process has its terminal is lost, so it is repeated.
const REPEAT: Duration = Duration::from_millis(250);
const LONGEST_TEXT: usize = 64 << 10;

pub struct Session<'a> {
    pub kubectl: &'a Kubectl,
    /// What follows `weir`.
    pub arguments: Vec<String>,
    pub count: Option<NonZeroU64>,
    pub duration: Duration,
    pub timeout: Duration,
    pub events: mpsc::Sender<Message>,
    pub stop: watch::Receiver<bool>,
}

impl Session<'_> {
    /// Says whether the node traced to the end. If not, it has sent the reason.
    pub async fn trace(&self, agent: &Agent) -> bool {
        let Err(failure) = self.follow(agent).await else { return true };
        let unanswered = failure.on(&agent.node, Some(&agent.pod));
        // The printer has its own error to report if it is gone.
        _ = self.events.send(Message::Unanswered(unanswered)).await;
        false
    }

    async fn follow(&self, agent: &Agent) -> Result<(), Failure> {
        let started = Instant::now();
        let (mut terminal, device) = pty_process::open().map_err(|error| {
            Reason::ExecFailed.because(format!("cannot open a pseudo-terminal: {error}"))
        })?;
        let mut kubectl = pty_process::Command::from(self.kubectl.on_terminal("exec"))
            .args(["--stdin", "--tty"])
            .args(agent.address())
            .args(&self.arguments)
            .stderr(Stdio::piped())
            .spawn(device)
            .map_err(unstarted)?;
        let (screen, keyboard) = terminal.split();
        let ending = async {
            let errors = read_errors(kubectl.stderr.take());
            let ((packets, text), errors) = tokio::join!(self.forward(&agent.node, screen), errors);
            let status = wait(&mut kubectl).await?;
            if status.success() {
                // kubectl may report success for a connection that was cut.
                let is_complete = self.is_stopping()
                    || started.elapsed() >= self.duration
                    || self.count.is_some_and(|count| packets >= count.get());
                let cut = || Reason::ExecFailed.because("its trace ended early");
                return is_complete.then_some(()).ok_or_else(cut);
            }
            let failure = Failure::of_exec(&[text, errors?].concat(), status);
            // Ctrl-C may end either program before it is ready for one.
            let was_interrupted = self.is_stopping() && matches!(status.code(), None | Some(130));
            if was_interrupted { Ok(()) } else { Err(failure) }
        };
        tokio::select! {
            outcome = ending => outcome,
            failure = self.interrupt(keyboard) => Err(failure),
        }
    }

    /// Passes the events on. Returns how many were packets, and the lines that were no events: a
    /// terminal mixes errors into the output.
    async fn forward(&self, node: &str, screen: ReadPty<'_>) -> (u64, Vec<u8>) {
        let mut packets = 0;
        let (mut screen, mut line, mut text) = (BufReader::new(screen), Vec::new(), Vec::new());
        // A terminal whose program has ended gives an error on Linux, and no bytes on macOS.
        while let Ok(1..) =
            (&mut screen).take(LONGEST_TEXT as u64).read_until(b'\n', &mut line).await
        {
            if let Ok(event) = serde_json::from_slice::<Map<String, Value>>(&line) {
                packets += u64::from(event.get("type").is_some_and(|kind| kind == "packet"));
                // Once it is stopping, the node must not wait for a slow reader.
                tokio::select! {
                    biased;
                    _ = self.events.send(Message::Event { node: node.into(), event }) => {}
                    () = self.stopping() => {}
                }
            } else if text.len() < LONGEST_TEXT {
                text.extend(line.trim_ascii_end().iter().chain(b"\n"));
            }
            line.clear();
        }
        (packets, text)
    }

    /// Stops the trace when that is asked for, or overdue. Returns only if the node does not obey.
    async fn interrupt(&self, keyboard: WritePty<'_>) -> Failure {
        _ = timeout(self.duration + self.timeout, self.stopping()).await;
        _ = timeout(self.timeout, press_ctrl_c(keyboard)).await;
        Reason::Timeout.because(format!(
            "it did not confirm the end of its trace, which stops by itself {} after its start",
            duration::format(self.duration)
        ))
    }

    fn is_stopping(&self) -> bool {
        *self.stop.borrow()
    }

    async fn stopping(&self) {
        // A sender that is gone means the same.
        _ = self.stop.clone().wait_for(|stop| *stop).await;
    }
}

async fn press_ctrl_c(mut keyboard: WritePty<'_>) -> Infallible {
    loop {
        // This fails only if kubectl has ended, which its exit status reports.
        _ = keyboard.write_all(CTRL_C).await;
        sleep(REPEAT).await;
    }
}
