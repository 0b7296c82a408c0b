//! `--socket-lb=off`.

use serde_json::json;
use weir::dataplane::{Target, pinned_hooks};
use weir_abi::Counter;
use weir_tests::{Lab, Protocol, Signal};

use crate::support::run;

#[test]
fn off_leaves_the_nodes_own_traffic_to_tc() {
    let lab = Lab::builder().start_n1();
    let node = &lab.n1;
    let socket_hooks = || {
        let hooks = node.enter(|| pinned_hooks(&node.pin_dir())).unwrap();
        hooks.iter().filter(|hook| hook.target == Target::Cgroup).count()
    };
    let backends = [&lab.a1, &lab.b1, &**node];
    let service = lab.deploy(lab.service().backends(&backends).balancer(node.vip()));
    let own = || lab.probes(&[node], service.internal());
    let (attached, held) = (socket_hooks(), own().only(Protocol::Tcp).hold());
    assert_ne!(attached, 0);

    node.stop(Signal::SIGTERM);
    node.start(&["--socket-lb=off"]);
    node.wait_for_log("serving from the pinned state");
    lab.settle();
    assert_eq!(socket_hooks(), 0);
    let in_sockets = node.counter(Counter::Socket);
    own().reach(&["a1", "b1", "n1"]);
    lab.probes(&lab.clients(), service.external()).reach(&["a1", "b1", "n1"]);
    held.are_intact();
    assert_eq!(node.counter(Counter::Socket), in_sockets);

    let status = run(node, "status -o json --sample 0").json();
    assert_eq!(status["settings"]["socketLb"], "off");
    assert_eq!(status["hooks"]["sockets"], json!({"attached": 0, "expected": 0}));
    assert_eq!(status["healthy"], true, "{status}");

    let held = own().only(Protocol::Tcp).hold();
    node.restart(Signal::SIGTERM);
    lab.settle();
    assert_eq!(socket_hooks(), attached);
    held.are_intact();
}

#[test]
fn off_needs_no_cgroup() {
    let lab = Lab::builder().build();
    let mut command = lab.n1.proxy_command(weir_tests::Proxy::Weir);
    command.args(["--socket-lb=off", "--cgroup-root=/nonexistent"]);
    lab.n1.launch_command(command);
    lab.n1.wait_healthy();
    let service = lab.deploy(lab.service().backends(&[&lab.b1]));
    lab.probes(&lab.clients()[1..], service.internal()).reach(&["b1"]);
}
