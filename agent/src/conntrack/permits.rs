//! Permits the offload of a TCP connection, once the kernel's conntrack can do without its segments.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsFd;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};
use aya::maps::{MapData, RingBuf};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use weir_abi::offload::{PERMITS, Permit, REQUESTS};

use super::kernel;
use crate::dataplane::{Dataplane, Map};
use crate::netlink::netfilter;

/// After each permit, which bounds the thread's cost on a node with very many connections.
const REST: Duration = Duration::from_micros(200);

/// The thread stops when this is dropped.
pub struct Permits(Option<(PipeWriter, JoinHandle<()>)>);

impl Permits {
    pub fn start(dataplane: &Dataplane) -> Result<Self> {
        let requests = MapData::from_fd(dataplane.map(REQUESTS).as_fd().try_clone_to_owned()?)
            .and_then(|ring| RingBuf::try_from(aya::maps::Map::RingBuf(ring)))
            .with_context(|| format!("cannot map {REQUESTS}"))?;
        let permits = Map::new(dataplane.map(PERMITS).clone())?;
        let (stopped, stop) = io::pipe()?;
        let thread = thread::Builder::new().name("offload-permits".into());
        let thread = thread.spawn(move || serve(requests, &permits, &stopped));
        Ok(Self(Some((stop, thread.context("cannot start a thread")?))))
    }
}

impl Drop for Permits {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

fn serve(mut requests: RingBuf<MapData>, permits: &Map<Permit, u32>, stopped: &PipeReader) {
    // Opened at once, so that the agent's descriptors do not depend on its traffic.
    let (mut socket, mut has_warned) = (netfilter::open().ok(), false);
    let mut grant = |permit: &Permit| {
        if kernel::is_in_use() {
            let socket = match &mut socket {
                Some(socket) => socket,
                None => socket.insert(netfilter::open()?),
            };
            kernel::be_liberal(socket, &permit.tuple)?;
        }
        permits.put(permit, &1)
    };
    loop {
        let mut sources =
            [stopped.as_fd(), requests.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        // An interruption only brings the next look forward.
        let _ = poll(&mut sources, PollTimeout::NONE);
        if sources[0].any() == Some(true) {
            return;
        }
        let Some(permit) = requests.next().map(|it| bytemuck::pod_read_unaligned(&it)) else {
            continue;
        };
        if let Err(error) = grant(&permit)
            && !std::mem::replace(&mut has_warned, true)
        {
            tracing::warn!("cannot update the kernel's conntrack, so TCP takes the stack: {error}");
        }
        thread::sleep(REST);
    }
}
