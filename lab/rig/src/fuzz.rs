//! Drives the real programs with damaged packets. Each must be passed unchanged, dropped under a
//! reason, or translated whole.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use weir_abi::Reason;
use weir_abi::protocol::{SCTP, TCP, UDP};
use weir_lab::Family;

use super::packet::{ACK, FIN, Ip, Packet, RST, SYN};
use super::{Action, Dissected, Hook, Link, Outcome, Rig, Sites};

const PACKETS_PER_SEED: usize = 400;

#[derive(clap::Args)]
pub struct Args {
    /// How many seeds to try, each with 400 packets
    #[arg(long, default_value_t = 1000)]
    seeds: u64,
    /// The first seed [default: a random one]
    #[arg(long)]
    from: Option<u64>,
}

pub fn main(args: &Args) -> Result<()> {
    let first = args.from.unwrap_or_else(|| fastrand::u32(..).into());
    let tally = run(first..first.saturating_add(args.seeds))?;
    println!("seeds from {first}: {tally:?}");
    Ok(())
}

/// How many packets met each fate.
#[derive(Debug, Default)]
pub struct Tally {
    pub passed: u64,
    pub translated: u64,
    pub dropped: u64,
}

pub fn run(seeds: Range<u64>) -> Result<Tally> {
    let (rig, mut tally) = (Rig::new(), Tally::default());
    for family in [Family::V4, Family::V6] {
        for protocol in [TCP, UDP, SCTP] {
            let sites = Sites::of(family);
            rig.serve(protocol, sites.frontend, &[sites.remote_pod], |_| {});
            rig.serve(protocol, sites.other_frontend, &[sites.local_pod], |_| {});
            rig.serve(protocol, sites.empty_frontend, &[], |_| {});
        }
    }
    for seed in seeds {
        rig.forget_flows();
        let mut rng = Rng::with_seed(seed);
        let mut answers: Vec<Packet> = Vec::new();
        for _ in 0..PACKETS_PER_SEED {
            let packet = rng.choice(&answers).filter(|_| rng.bool()).cloned();
            let packet = packet.unwrap_or_else(|| request(&mut rng));
            let input = damaged(&packet, &mut rng);
            let hook =
                *rng.choice(&[Hook::Ingress, Hook::Ingress, Hook::Egress, Hook::Xdp]).unwrap();
            let link = *rng.choice(&[Link::Uplink, Link::Pod]).unwrap();
            let Some(outcome) = rig.try_run(hook, link, packet.ip.source.is_ipv4(), &input, 0)
            else {
                continue;
            };
            judge(&input, &outcome, &mut tally).with_context(|| {
                format!("seed {seed}, {hook:?} of {link:?}: {input:02x?} became {outcome:02x?}")
            })?;
            if let Some((from, to)) = Dissected::new(&outcome.bytes).and_then(|out| out.ends())
                && outcome.counted.contains(&Reason::FlowOpened)
            {
                answers.push(packet.from(from).to(to).answer());
            }
        }
    }
    Ok(tally)
}

fn request(rng: &mut Rng) -> Packet {
    let sites = Sites::of(if rng.bool() { Family::V4 } else { Family::V6 });
    let mut source = rng.choice([sites.client, sites.local_pod, sites.node]).unwrap();
    source.set_port(rng.u16(40_000..40_003));
    let destinations =
        [sites.frontend, sites.other_frontend, sites.empty_frontend, sites.local_pod];
    Packet::first(rng.choice([TCP, UDP, SCTP]).unwrap(), source, rng.choice(destinations).unwrap())
}

fn damaged(packet: &Packet, rng: &mut Rng) -> Vec<u8> {
    let flags = rng.choice([SYN, ACK, ACK, FIN | ACK, RST, rng.clone().u8(..)]).unwrap();
    let packet = if rng.bool() { packet.clone() } else { packet.then(flags) };
    let mut packet = packet.sized(rng.choice([0, 1, 30, 30, 1470]).unwrap());
    packet.ip.options = rng.u8(..4) == 0;
    let mut bytes = match rng.u8(..6) {
        0 => rng.choice(packet.fragments(8 * rng.clone().usize(1..5))).unwrap(),
        1 => {
            let quote = packet.answer().bytes();
            let ip = Ip::new(packet.ip.source, packet.ip.destination);
            ip.too_big(&quote[..rng.usize(..=quote.len())])
        }
        _ => packet.bytes(),
    };
    for _ in 0..rng.choice([0, 0, 1, 1, 2, 6]).unwrap() {
        // Lengths, offsets and protocols are at the front of each header.
        let reach = bytes.len().min(rng.choice([10, 64, 128]).unwrap());
        let at = rng.usize(..reach);
        match rng.u8(..6) {
            0 => bytes.truncate(rng.usize(1..=bytes.len())),
            1 => bytes.extend([0; 7]),
            2 => bytes[at] = rng.choice([0, 1, 6, 17, 43, 44, 58, 60, 132, 255]).unwrap(),
            3 => bytes[at] = rng.u8(..),
            _ => bytes[at] ^= 1 << rng.u8(..8),
        }
    }
    bytes
}

fn judge(input: &[u8], outcome: &Outcome, tally: &mut Tally) -> Result<()> {
    let counted = |test: fn(Reason) -> bool| outcome.counted.iter().copied().any(test);
    if counted(Reason::is_failure) {
        tally.dropped += 1;
        ensure!(!counted(|counter| counter == Reason::RewriteFailed), "a rewrite failed");
        if outcome.action != Action::Drop {
            ensure!(outcome.action == Action::Redirect, "a failed packet went on");
            let answer = Dissected::new(&outcome.bytes).context("the answer does not parse")?;
            ensure!(answer.checksum_errors() == (0, 0), "the answer has a bad checksum");
        }
    } else if counted(Reason::is_forward) {
        tally.translated += 1;
        let before =
            Dissected::new(input).context("a packet that does not parse was translated")?;
        let after = Dissected::new(&outcome.bytes).context("the result does not parse")?;
        ensure!(outcome.action != Action::Drop, "a translated packet was dropped");
        ensure!(input.len() == outcome.bytes.len(), "the length changed");
        ensure!(before.checksum_errors() == after.checksum_errors(), "it is half rewritten");
    } else if outcome.action != Action::Drop || !counted(|counter| counter == Reason::FragmentHeld)
    {
        tally.passed += 1;
        ensure!(outcome.action == Action::Pass, "it was taken with no reason counted");
        ensure!(outcome.bytes == input, "it was changed with nothing counted");
    }
    Ok(())
}
