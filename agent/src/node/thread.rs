//! The reconciler's thread: it wakes for netlink's news, for commands, and for the heartbeat.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockType, recv, send, socketpair};
use tokio::sync::watch;

use super::reconciler::{Depth, Reconciler};
use super::status::Status;
use crate::dataplane::{Dataplane, now};
use crate::node_config::NodeSettings;

/// The socket programs step in for an agent that has been silent for two seconds.
const HEARTBEAT_MILLISECONDS: u16 = 500;
/// Nothing announces that a link was detached or a map edited, so they are checked this often.
const AUDIT: Duration = Duration::from_secs(3);

enum Command {
    Update(Box<NodeSettings>),
    TakeOver,
}

type Reply = mpsc::Sender<Result<()>>;

/// Dropping it stops the thread, and leaves everything attached.
pub struct ReconcilerThread {
    dataplane: Arc<Dataplane>,
    commands: mpsc::Sender<(Command, Reply)>,
    status: watch::Receiver<Status>,
    /// A byte on this socket wakes the thread, and closing it ends the thread.
    worker: Option<(OwnedFd, JoinHandle<()>)>,
}

impl ReconcilerThread {
    /// Hooks the calling thread's network namespace, and returns when that is done. If an earlier
    /// agent's programs still serve from other maps, they are left alone until [`Self::synced`].
    pub fn start(dataplane: Arc<Dataplane>, settings: NodeSettings) -> Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC;
        let (bell, rung) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, flags)?;
        let (commands, inbox) = mpsc::channel();
        let (publisher, status) = watch::channel(Status::default());
        let (reply, started) = mpsc::channel();
        let shared = Arc::clone(&dataplane);
        let work = move || match Reconciler::start(&shared, settings, publisher) {
            Ok(mut reconciler) => {
                let _ = reply.send(Ok(()));
                serve(&mut reconciler, &rung, &inbox);
            }
            Err(error) => drop(reply.send(Err(error))),
        };
        let thread = std::thread::Builder::new().name("reconciler".into()).spawn(work)?;
        let this = Self { dataplane, commands, status, worker: Some((bell, thread)) };
        started.recv().context("the reconciler's thread has died")?.map(|()| this)
    }

    /// Returns when the new settings are in force.
    pub fn update(&self, settings: NodeSettings) -> Result<()> {
        self.call(Command::Update(Box::new(settings)))
    }

    /// Records that the Service maps match the cluster, and switches the hooks over to them if an
    /// earlier agent's programs were still serving.
    pub fn synced(&self) -> Result<()> {
        self.dataplane.runtime().synced().store(now().max(1), Ordering::SeqCst);
        if self.dataplane.is_in_charge() { Ok(()) } else { self.call(Command::TakeOver) }
    }

    pub fn status(&self) -> Status {
        self.status.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<Status> {
        self.status.clone()
    }

    fn call(&self, command: Command) -> Result<()> {
        let (reply, answer) = mpsc::channel();
        if let (Ok(()), Some((bell, _))) = (self.commands.send((command, reply)), &self.worker) {
            send(bell.as_raw_fd(), &[0], MsgFlags::MSG_NOSIGNAL)?;
        }
        answer.recv().context("the reconciler's thread has died")?
    }
}

impl Drop for ReconcilerThread {
    fn drop(&mut self) {
        if let Some((bell, thread)) = self.worker.take() {
            drop(bell);
            let _ = thread.join();
        }
    }
}

fn serve(
    reconciler: &mut Reconciler<'_>,
    bell: &OwnedFd,
    inbox: &mpsc::Receiver<(Command, Reply)>,
) {
    let mut audit_due = Instant::now() + AUDIT;
    loop {
        let sources = reconciler.sockets().chain([bell.as_fd()]);
        let mut sources: Vec<_> = sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        // An interruption only brings the next reconcile forward.
        let _ = poll(&mut sources, HEARTBEAT_MILLISECONDS);
        if recv(bell.as_raw_fd(), &mut [0], MsgFlags::MSG_DONTWAIT) == Ok(0) {
            return;
        }
        for (command, reply) in inbox.try_iter() {
            let _ = reply.send(match command {
                Command::Update(settings) => reconciler.update(*settings),
                Command::TakeOver => reconciler.take_over(),
            });
        }
        let audit = Instant::now() >= audit_due;
        // The reconciler publishes a failure, and tries again next time.
        let _ = reconciler.reconcile(if audit { Depth::Audit } else { Depth::Changes });
        if audit {
            audit_due = Instant::now() + AUDIT;
        }
    }
}
