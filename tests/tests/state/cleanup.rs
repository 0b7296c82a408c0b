use weir_tests::{Family, Signal, stdout_of};

use crate::layouts::{NEW_FRONTENDS, upgrade};
use crate::support::{pin_names, refusal, serving};

#[test]
fn cleanup_refuses_a_running_agent_and_then_leaves_only_what_is_not_weir_s() {
    let (lab, service) = serving(&["--xdp=eth0"]);
    let node = &lab.n1;
    assert!(refusal(&mut node.weir(&["cleanup"])).contains("an agent is running"));
    lab.c1.tcp(service.cluster_ip(Family::V4)).answer();

    node.stop(Signal::SIGTERM);
    std::fs::create_dir(node.pins().join("neighbour")).unwrap();
    // XDP, two at tc for the uplink and each of three pods, and eight on the cgroup.
    assert!(stdout_of(&mut node.weir(&["cleanup"])).starts_with("Removed 18 hooks"));
    assert_eq!(pin_names(node), ["neighbour"]);
    assert!(!node.sh("ip link show eth0").contains("xdp"));
    assert!(!node.sh("tc qdisc show").contains("clsact"));
    lab.client.tcp(service.node_port(node, Family::V4)).is_unserved();
    node.tcp(service.node_port(node, Family::V4)).is_unserved();
}

#[test]
fn cleanup_removes_a_layout_that_it_does_not_know() {
    let (lab, service) = serving(&[]);
    upgrade(&lab, NEW_FRONTENDS);
    let probe = lab.client.tcp(service.node_port(&lab.n1, Family::V6));
    probe.answer();

    stdout_of(&mut lab.n1.weir(&["cleanup"]));
    assert!(!lab.n1.pins().exists());
    probe.is_unserved();
    assert!(stdout_of(&mut lab.n1.weir(&["cleanup"])).starts_with("Removed 0 hooks"));
}
