use std::io;
use std::net::UdpSocket;
use std::ops::Range;
use std::process::{Command, Stdio};

use anyhow::ensure;
use weir_tests::usage::Usage;
use weir_tests::{Family, Lab, Node, Signal, eventually};

use crate::support::{MIB, fill, maps, wait_for_gc};

/// Their entries are 23 MiB.
const FLOWS: u32 = 100_000;
const MOST_GROWTH: u64 = 4 * MIB;

/// Runs it to its end, and returns the peak resident memory of it or any of its children.
#[expect(clippy::zombie_processes, reason = "wait4 reaps it")]
fn peak_of(mut command: Command) -> u64 {
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let errors = io::read_to_string(child.stderr.take().unwrap()).unwrap();
    let (pid, mut status) = (child.id().cast_signed(), 0);
    // SAFETY: zeroes are a valid `rusage`, and both pointers outlive the call.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        assert_eq!(libc::wait4(pid, &raw mut status, 0, &raw mut usage), pid);
        usage
    };
    assert_eq!(status, 0, "{command:?}: {errors}");
    usage.ru_maxrss.cast_unsigned() << 10
}

fn agent(node: &Node) -> Usage {
    Usage(node.pid().unwrap())
}

#[track_caller]
fn assert_flat(what: &str, empty: u64, full: u64) {
    assert!(full <= empty + MOST_GROWTH, "{what} grew from {empty} to {full} bytes");
}

#[test]
fn commands_read_the_flows_in_batches() {
    let lab = Lab::builder().start_n1();
    let node = &lab.n1;
    let commands: [&[&str]; 3] = [&["flows", "-o", "json"], &["status"], &["report", "--file=-"]];
    let peaks = || commands.map(|words| peak_of(node.weir(words)));
    let drain = || peak_of(node.weir(&["cleanup", "--drain", "--timeout=0", "--force"]));
    let (empty, empty_drain) = (peaks(), drain());

    node.restart(Signal::SIGTERM);
    assert_eq!(fill(node, FLOWS), FLOWS);
    for ((words, empty), full) in commands.iter().zip(empty).zip(peaks()) {
        assert_flat(words[0], empty, full);
    }
    assert_flat("a drain", empty_drain, drain());
}

#[test]
fn the_agent_migrates_and_collects_in_batches() {
    let lab = Lab::builder().start_n1();
    let node = &lab.n1;
    let resize = |room: u32, flows| {
        node.stop(Signal::SIGKILL);
        node.start(&[&format!("--max-flows={room}"), "--max-pending-flows=1000"]);
        wait_for_gc(node, flows);
        assert_eq!(maps(node).flows.capacity(), 2 * (room + 1000));
        agent(node).peak_memory() << 10
    };
    let empty = resize(2 * FLOWS, 0);
    assert_eq!(fill(node, FLOWS), FLOWS);
    assert_flat("the agent", empty, resize(FLOWS + FLOWS / 10, FLOWS));
}

#[test]
fn the_agent_imports_and_follows_conntrack_in_batches() {
    const PORTS: Range<u16> = 10_000..30_000;
    let lab = Lab::builder().build();
    let node = &lab.n1;
    let service = lab.service().backends(&[&lab.a1]);
    lab.apply(&service);
    let frontend = service.cluster_ip(Family::V4);
    let backend = lab.a1.at(Family::V4, service.slices[0].port);
    node.sh(&format!(
        "nft 'table ip earlier {{ chain in {{ type nat hook prerouting priority dstnat; \
         ip daddr {} meta l4proto udp dnat to {backend}; }}; }}'
         sysctl -q net.netfilter.nf_conntrack_udp_timeout=600",
        frontend.ip()
    ));
    let peak = || agent(node).peak_memory() << 10;
    node.start(&[]);
    wait_for_gc(node, 0);
    let empty = peak();
    node.stop(Signal::SIGTERM);
    peak_of(node.weir(&["cleanup"]));

    let open = |name, ports: Range<u16>| {
        let client = lab.add_pod(node, name);
        client.udp(frontend).answer();
        client.enter(|| {
            for port in ports {
                UdpSocket::bind(("0.0.0.0", port)).unwrap().send_to(b"?", frontend).unwrap();
            }
        });
        client
    };
    let many = ["x", "y", "z"].map(|name| open(name, PORTS));
    let few = open("few", PORTS.start..PORTS.start + 20);
    node.start(&[]);
    let flows = many.len() * PORTS.len();
    assert_flat("the import", empty, peak());
    node.stop(Signal::SIGTERM);

    // Entries go only once the agent has read all of conntrack.
    let count = || maps(node).flows.count().unwrap();
    let before = count();
    assert!(before > 2 * flows, "it imported only {before} entries");
    node.sh(&format!("conntrack -D -p udp -s {}", few.at(Family::V4, 0).ip()));
    node.start(&[]);
    eventually(|| {
        ensure!(count() < before, "every entry outlives conntrack's");
        Ok(())
    });
    assert_flat("the survey", empty, peak());
    assert!(count() >= 2 * flows, "it forgot flows that conntrack has");
}
