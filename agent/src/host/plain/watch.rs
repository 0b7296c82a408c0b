//! Reads netfilter's rules and the IPsec policies again when they have changed.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use nix::time::ClockId;

use super::judge::{self, Rules};
use super::verdict::Verdict;
use crate::host::firewall::{legacy, nftables};
use crate::host::ipsec;
use crate::host::snapshot::Snapshot;
use crate::netlink::{Message, Socket, errno};

/// An overflow costs no more than one reading.
const QUEUE: usize = 1 << 20;
/// How many datagrams are taken from a socket before the thread's other work has its turn.
const BATCH: usize = 1024;
/// Legacy iptables announces nothing, so its tables' sizes are compared this often.
const POLL: Duration = Duration::from_secs(1);
/// For changes that leave no trace: a legacy table keeps its size, or a table dies with its owner.
const REREAD: Duration = Duration::from_secs(30);
/// A reading that costs more CPU time than `BRIEF` is followed by a rest `REST` times as long.
const BRIEF: Duration = Duration::from_millis(10);
const REST: u32 = 20;

/// Judges the calling thread's network namespace once.
pub fn read(host: &Snapshot) -> Verdict {
    let mut verdict = judge_rules();
    judge::routing(host, &mut verdict);
    verdict
}

fn judge_rules() -> Verdict {
    let mut policies = ipsec::read();
    let selectors =
        policies.as_mut().map(|it| std::mem::take(&mut it.outbound)).unwrap_or_default();
    let ipsec = policies.map(|policies| policies.first);
    let rules = Rules { nftables: nftables::outlines(), legacy: legacy::outlines(), ipsec };
    Verdict { selectors, ..judge::rules(&rules) }
}

/// Of this thread, so that a busy node does not lengthen the rests.
fn cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
}

struct Source {
    socket: Socket,
    matters: fn(Message<'_>) -> bool,
}

impl Source {
    fn open(protocol: i32, groups: &[u32], matters: fn(Message<'_>) -> bool) -> io::Result<Self> {
        let socket = Socket::open(protocol)?;
        socket.subscribe(groups, QUEUE).map(|()| Self { socket, matters })
    }

    /// Whether something that matters was announced, or a notification was lost.
    fn has_news(&mut self) -> bool {
        let mut news = false;
        for _ in 0..BATCH {
            match self.socket.notifications(|message| news = news || (self.matters)(message)) {
                Ok(true) => {}
                Ok(false) => break,
                Err(_) => news = true,
            }
        }
        news
    }
}

pub struct RuleWatch {
    sources: Vec<Source>,
    /// Whether a subscription was refused, so that the rules must be polled.
    deaf: bool,
    /// Of the rules alone.
    verdict: Verdict,
    stale: bool,
    /// `None` if it could not be read.
    legacy: Option<Vec<legacy::Info>>,
    poll_due: Instant,
    reread_due: Instant,
    rested: Instant,
}

impl RuleWatch {
    /// The first [`Self::catch_up`] reads the rules.
    pub fn open() -> Self {
        let group = libc::NFNLGRP_NFTABLES.cast_unsigned();
        let sources = [
            Source::open(libc::NETLINK_NETFILTER, &[group], nftables::changes_outlines),
            Source::open(libc::NETLINK_XFRM, &ipsec::GROUPS, ipsec::changes_policies),
        ];
        let now = Instant::now();
        let absent = |error: &io::Error| errno(error) == Some(libc::EPROTONOSUPPORT);
        Self {
            deaf: sources.iter().any(|it| it.as_ref().is_err_and(|error| !absent(error))),
            sources: sources.into_iter().flatten().collect(),
            verdict: Verdict::default(),
            stale: true,
            legacy: None,
            poll_due: now,
            reread_due: now,
            rested: now,
        }
    }

    /// When one is readable, [`Self::catch_up`] has work. It also wants a call each second.
    pub fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.sources.iter().map(|source| source.socket.as_fd())
    }

    /// Returns whether the verdict has changed.
    pub fn catch_up(&mut self) -> bool {
        for source in &mut self.sources {
            self.stale |= source.has_news();
        }
        let now = Instant::now();
        if now >= self.poll_due {
            let legacy = legacy::fingerprint().ok();
            let may_mislead = legacy.as_deref() != Some(&[]) || !self.verdict.reasons.is_empty();
            self.stale |= legacy != self.legacy
                || self.deaf
                || self.verdict.unread.is_some()
                || (may_mislead && now >= self.reread_due);
            (self.legacy, self.poll_due) = (legacy, now + POLL);
        }
        if !self.stale || now < self.rested {
            return false;
        }
        let before = cpu_time();
        let verdict = judge_rules();
        let took = cpu_time().saturating_sub(before);
        self.rested = if took > BRIEF { now + took * (1 + REST) } else { now };
        (self.stale, self.reread_due) = (false, now + REREAD);
        std::mem::replace(&mut self.verdict, verdict) != self.verdict
    }

    pub fn verdict(&self, host: &Snapshot) -> Verdict {
        let mut verdict = self.verdict.clone();
        judge::routing(host, &mut verdict);
        verdict
    }
}
