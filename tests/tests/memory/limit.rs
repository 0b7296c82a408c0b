use weir_tests::{Family, Lab, Signal};

use crate::cgroup::MemoryCgroup;
use crate::support::{MIB, fill, maps, wait_for_gc};

/// What the chart requests.
const LIMIT: u64 = 256 * MIB;

#[test]
fn a_full_table_fits_under_the_limit_and_the_agent_restarts() {
    assert!(include_str!("../../../deploy/chart/values.yaml").contains("memory: 256Mi"));
    let cgroup = MemoryCgroup::new(LIMIT);
    let lab = Lab::builder().build();
    let node = &lab.n1;
    let service = lab.service().backends(&[&lab.a1]);
    lab.apply(&service);
    node.launch_command(cgroup.agent(node, &[]));
    node.wait_healthy();
    let (held, _) = lab.c1.tcp(service.cluster_ip(Family::V4)).hold();

    let (room, empty) = (maps(node).flows.capacity() / 2, cgroup.usage());
    let restart = || {
        node.stop(Signal::SIGKILL);
        node.launch_command(cgroup.agent(node, &[]));
        node.wait_healthy();
    };
    // The programs did not add these, so only a new agent's first pass finds them at once.
    fill(node, room);
    restart();
    node.wait_for_log("the flow table has grown");
    let flows = fill(node, room);
    assert!(flows + 10 > room, "memory ran out at {flows} of {room} flows");
    // The costs that the manual states, which differ by kernel.
    let each = (cgroup.usage() - empty) / u64::from(flows);
    println!("{flows} flows at {each} bytes, {} MiB in all", cgroup.usage() / MIB);
    assert!((380..=540).contains(&each), "a flow costs {each} bytes");

    restart();
    wait_for_gc(node, flows);
    held.ask().unwrap();
    // The node's own connections need no entry.
    node.tcp(service.cluster_ip(Family::V4)).ask().unwrap();
}

#[test]
fn a_table_that_the_limit_cannot_hold_is_named() {
    let cgroup = MemoryCgroup::new(LIMIT);
    let lab = Lab::builder().build();
    let node = &lab.n1;
    node.launch_command(cgroup.agent(node, &["--max-flows=1000000"]));
    node.wait_healthy();
    let warning = node.wait_for_log("more than the memory limit");
    assert!(warning.contains("256 MiB") && warning.contains("--max-flows"), "{warning}");
    node.stop(Signal::SIGTERM);

    node.launch_command(cgroup.agent(node, &["--max-pending-flows=16000000"]));
    assert!(!node.wait().success());
    let log = node.log();
    let last = log.lines().last().unwrap();
    for words in ["weir_evictable", "out of memory", "256 MiB", "limits.memory", "--max-pending"] {
        assert!(last.contains(words), "{log}");
    }
}

#[test]
fn a_new_pod_with_a_lower_limit_keeps_the_maps() {
    let [before, after] = [2 * LIMIT, LIMIT / 2].map(MemoryCgroup::new);
    let lab = Lab::builder().build();
    let node = &lab.n1;
    let ids = || {
        let maps = maps(node);
        [maps.flows.raw(), maps.pending.raw(), maps.affinity.raw(), maps.backends.raw()]
            .map(weir::dataplane::RawMap::id)
    };
    node.launch_command(before.agent(node, &[]));
    node.wait_healthy();
    let old = ids();
    node.stop(Signal::SIGTERM);

    node.launch_command(after.agent(node, &[]));
    node.wait_healthy();
    assert_eq!(ids(), old);
}
