//! weir and other owners on one device's tc hooks and qdiscs, whichever comes first.

use std::net::IpAddr;

use anyhow::ensure;
use aya::programs::tc::TcAttachOptions;
use aya::programs::{LinkOrder, SchedClassifier, TcAttachType};
use weir::dataplane::{Dataplane, Options, PinDir, Sizes};
use weir::host::{Hooks, Settings};
use weir_tests::addresses::ECHO_PORT;
use weir_tests::parts::plugins::Attachment;
use weir_tests::{
    Failure, Family, Host, Lab, Load, Node, Protocol, Service, Signal, eventually, stdout_of, tools,
};

use crate::sys::pin_program;

const LINK: &str = "veth-c1";
const END_THE_CHAIN: i32 = 0;
const GO_ON: i32 = -1;

/// Pins a policy that drops the packets of 701 to 800 bytes, and the IPv4 ones from or to `hidden`.
/// So its verdicts tell both whether it runs, and what it sees.
fn pin_policy(node: &Node, name: &str, hidden: IpAddr, verdict: i32) -> String {
    const SCHED_CLS: u64 = 3;
    let IpAddr::V4(hidden) = hidden else { panic!("{hidden} is not IPv4") };
    let (hidden, verdict) = (u64::from(hidden.to_bits()), u64::from(verdict.cast_unsigned()));
    let instructions = [
        0x0000_0000_0000_16bf,      // r6 = skb
        0x0000_0000_0000_1261,      // r2 = skb->len
        0x0000_02bc_0001_02b5,      // if r2 <= 700, skip one
        0x0000_0320_0006_02b5,      // if r2 <= 800, drop
        0x0000_001a_0000_0020,      // r0 = the source
        hidden << 32 | 0x0004_0016, // if r0 == hidden, drop
        0x0000_001e_0000_0020,      // r0 = the destination
        hidden << 32 | 0x0002_0016, // if r0 == hidden, drop
        verdict << 32 | 0xb7,       // r0 = verdict
        0x0000_0000_0000_0095,      // exit
        0x0000_0002_0000_00b7,      // r0 = TC_ACT_SHOT
        0x0000_0000_0000_0095,      // exit
    ];
    pin_program(node, name, SCHED_CLS, &instructions)
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Filter,
    Tcx,
}

fn ways() -> Vec<Way> {
    if tools::linux_is_at_least(6, 6) { vec![Way::Filter, Way::Tcx] } else { vec![Way::Filter] }
}

/// Another owner's program, as far in front as it can get on both sides of a device.
struct Neighbour<'a> {
    node: &'a Node,
    device: &'a str,
    links: Option<SchedClassifier>,
}

impl<'a> Neighbour<'a> {
    fn attach(node: &'a Node, device: &'a str, program: &str, way: Way) -> Self {
        if way == Way::Filter {
            let filter = format!("prio 1 handle 1 bpf direct-action pinned {program}");
            node.sh(&format!(
                "tc qdisc replace dev {device} clsact
                 tc filter add dev {device} ingress {filter}
                 tc filter add dev {device} egress {filter}"
            ));
            return Self { node, device, links: None };
        }
        let links = node.enter(|| {
            let mut program = SchedClassifier::from_pin(program).unwrap();
            for side in [TcAttachType::Ingress, TcAttachType::Egress] {
                let first = TcAttachOptions::TcxOrder(LinkOrder::first());
                program.attach_with_options(device, side, first).unwrap();
            }
            program
        });
        Self { node, device, links: Some(links) }
    }

    fn detach(self) {
        if self.links.is_none() {
            for side in ["ingress", "egress"] {
                self.node
                    .sh(&format!("tc filter del dev {} {side} prio 1 handle 1 bpf", self.device));
            }
        }
    }
}

/// Hooks the node as a kernel before 6.6 would. An agent that comes later keeps the filters.
fn hook_with_filters(node: &Node, sizes: Sizes) -> Hooks {
    node.enter(|| {
        let options = Options { sizes, force_clsact: true, ..Options::default() };
        let lock = PinDir::prepare(&node.pin_dir()).unwrap().lock().unwrap();
        let settings =
            Settings { cgroup_root: Some(node.cgroup_root().into()), ..Settings::default() };
        Hooks::start(Dataplane::open(lock, &options).unwrap(), settings).unwrap()
    })
}

fn start(lab: &Lab, way: Way) {
    if way == Way::Filter {
        drop(hook_with_filters(&lab.n1, Sizes::SMALL));
    }
    lab.n1.start(&[]);
    lab.settle();
}

fn clean_up(node: &Node) {
    node.stop(Signal::SIGTERM);
    stdout_of(&mut node.weir(&["cleanup"]));
}

/// A lab without weir, a Service, and a policy that must never see the Service's address.
fn lab_with_policy(verdict: i32) -> (Lab, Service, String) {
    let lab = Lab::builder().build();
    let service = lab.service().backends(&[&lab.a1, &lab.b1]).balancer(lab.n1.vip());
    lab.apply(&service);
    let policy = pin_policy(&lab.n1, "policy", service.cluster_ip(Family::V4).ip(), verdict);
    (lab, service, policy)
}

#[track_caller]
fn assert_served_and_policed(lab: &Lab, pod: &Host, service: &Service) {
    let probes = lab.probes(&[pod], service.internal());
    probes.reach(&["a1", "b1"]);
    probes.clone().only(Protocol::Tcp).sizes(100_000, 100_000).reach(&["a1", "b1"]);
    let datagrams = probes.only(Protocol::Udp).family(Family::V4);
    datagrams.clone().sizes(700, 0).fail(Failure::Dropped);
    datagrams.sizes(0, 700).fail(Failure::Dropped);
}

fn qdiscs(node: &Node, device: &str) -> String {
    node.sh(&format!("tc qdisc show dev {device}"))
}

#[track_caller]
fn wait_for_qdisc(node: &Node, device: &str, text: &str, present: bool) {
    eventually(|| {
        let qdiscs = qdiscs(node, device);
        ensure!(qdiscs.contains(text) == present, qdiscs);
        Ok(())
    });
}

/// What `weir status` says of other owners' programs.
fn findings(node: &Node) -> String {
    let output = node.weir(&["status", "--sample=0", "--output=json"]).output().unwrap();
    let status: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let all = status["findings"].as_array().unwrap().iter();
    let about_hooks = all.filter(|it| it["check"] == "neighbours" || it["check"] == "hooks");
    about_hooks.map(|finding| finding["message"].as_str().unwrap()).collect()
}

#[track_caller]
fn wait_for_finding(node: &Node, text: &str) {
    eventually(|| {
        let findings = findings(node);
        ensure!(findings.contains(text), findings);
        Ok(())
    });
}

fn loads(lab: &Lab, service: &Service) -> Vec<Load> {
    let probes = lab.probes(&[&lab.c1], service.internal()).family(Family::V4);
    let held = probes.0.iter().map(|probe| probe.hold().0.load());
    let loads: Vec<_> = held.chain(probes.loads()).collect();
    for load in &loads {
        load.advance(3);
    }
    loads
}

fn finish(loads: Vec<Load>) {
    for load in loads {
        load.finish();
    }
}

/// Each way of weir's with each of the neighbour's. Where there is tcx, weir starts out with it.
fn in_each_pairing(test: impl Fn(Way, Way)) {
    for own in ways() {
        for theirs in ways().into_iter().filter(|it| own == Way::Tcx || *it == Way::Filter) {
            println!("weir: {own:?}, the neighbour: {theirs:?}");
            test(own, theirs);
        }
    }
}

#[test]
fn a_policy_that_comes_later_sees_backends_in_both_directions() {
    in_each_pairing(|own, theirs| {
        let (lab, service, policy) = lab_with_policy(END_THE_CHAIN);
        start(&lab, own);
        let open = || lab.probes(&[&lab.c1], service.internal()).hold();
        // One of weir's own kind gets in front, and lets packets pass weir by until it has moved.
        let early = (own != theirs).then(open);
        let neighbour = Neighbour::attach(&lab.n1, LINK, &policy, theirs);
        assert_served_and_policed(&lab, &lab.c1, &service);
        let held = early.unwrap_or_else(open);
        held.are_intact();
        assert_eq!(findings(&lab.n1), "");

        // What weir has translated and redirected into the link is not translated again.
        let itself = lab.deploy(lab.service().backends(&[&lab.c1]));
        lab.probes(&[&lab.c1, &lab.n1], itself.internal()).reach(&["c1"]);

        neighbour.detach();
        wait_for_qdisc(&lab.n1, LINK, "htb", false);
        held.are_intact();
    });
}

#[test]
fn a_policy_that_came_first_sees_the_same_through_a_restart_and_outlasts_cleanup() {
    in_each_pairing(|own, theirs| {
        let (lab, service, policy) = lab_with_policy(END_THE_CHAIN);
        let _neighbour = Neighbour::attach(&lab.n1, LINK, &policy, theirs);
        let before = qdiscs(&lab.n1, LINK);
        start(&lab, own);
        assert_served_and_policed(&lab, &lab.c1, &service);
        let loads = loads(&lab, &service);
        lab.n1.restart(Signal::SIGKILL);
        lab.settle();
        finish(loads);

        lab.n1.sh(&format!("tc qdisc del dev {LINK} root"));
        assert_served_and_policed(&lab, &lab.c1, &service);

        clean_up(&lab.n1);
        assert_eq!(qdiscs(&lab.n1, LINK), before);
        let direct = lab.probes(&[&lab.c1], lab.a1.addresses.port(ECHO_PORT));
        direct.reach(&["a1"]);
        direct.only(Protocol::Udp).sizes(0, 700).fail(Failure::Dropped);
    });
}

#[test]
fn moving_in_front_of_a_program_breaks_no_connection() {
    in_each_pairing(|own, theirs| {
        let (lab, service, policy) = lab_with_policy(GO_ON);
        let observer = pin_policy(&lab.n1, "observer", IpAddr::from([192, 0, 2, 255]), GO_ON);
        start(&lab, own);
        let probes = lab.probes(&[&lab.c1], service.internal()).only(Protocol::Tcp);
        let loads: Vec<_> = probes.0.iter().map(|probe| probe.hold().0.load()).collect();
        let neighbour = Neighbour::attach(&lab.n1, LINK, &observer, theirs);
        wait_for_qdisc(&lab.n1, LINK, "htb", true);
        eventually(|| {
            let findings = findings(&lab.n1);
            ensure!(findings.is_empty(), findings);
            Ok(())
        });
        finish(loads);

        neighbour.detach();
        let _neighbour = Neighbour::attach(&lab.n1, LINK, &policy, theirs);
        assert_served_and_policed(&lab, &lab.c1, &service);
    });
}

#[test]
fn a_program_that_ends_an_uplinks_chain_does_not_skip_weir() {
    in_each_pairing(|own, theirs| {
        let (lab, service, policy) = lab_with_policy(END_THE_CHAIN);
        start(&lab, own);
        let _neighbour = Neighbour::attach(&lab.n1, "eth0", &policy, theirs);
        let probes = lab.probes(&[&lab.client], service.external());
        probes.reach(&["a1", "b1"]);
        probes.only(Protocol::Udp).sizes(0, 700).fail(Failure::Dropped);
        wait_for_finding(&lab.n1, "eth0: other programs see backends' addresses on ingress");
        assert!(!qdiscs(&lab.n1, "eth0").contains("htb"));
    });
}

#[test]
fn another_owners_root_qdisc_is_kept_and_reported() {
    let (lab, service, policy) = lab_with_policy(END_THE_CHAIN);
    lab.n1.sh(&format!("tc qdisc add dev {LINK} root handle 1: pfifo limit 123"));
    let _neighbour = Neighbour::attach(&lab.n1, LINK, &policy, Way::Filter);
    let before = qdiscs(&lab.n1, LINK);
    lab.n1.start(&[]);
    // The policy hides only the IPv4 address.
    lab.probes(&[&lab.c1], service.internal()).family(Family::V6).reach(&["a1", "b1"]);
    wait_for_finding(&lab.n1, "veth-c1: other programs run after weir's on egress");
    lab.n1.wait_for_log("`pfifo` qdisc is its root");
    assert_eq!(qdiscs(&lab.n1, LINK), before);

    lab.n1.sh(&format!("tc qdisc del dev {LINK} root"));
    assert_served_and_policed(&lab, &lab.c1, &service);
}

#[test]
fn a_tbf_keeps_its_limit_with_weirs_queue_and_after_it() {
    let (lab, service, policy) = lab_with_policy(END_THE_CHAIN);
    lab.n1.sh(&format!("tc qdisc add dev {LINK} root handle 1: tbf rate 1gbit burst 1m limit 3m"));
    lab.n1.start(&[]);
    for _ in 0..2 {
        let neighbour = Neighbour::attach(&lab.n1, LINK, &policy, Way::Filter);
        assert_served_and_policed(&lab, &lab.c1, &service);
        wait_for_qdisc(&lab.n1, LINK, "parent 7765:1 limit 3Mb", true);
        let queue = lab.n1.sh(&format!("tc -s qdisc show dev {LINK} parent 7765:1"));
        assert!(queue.contains("Sent") && !queue.contains("Sent 0 "), "{queue}");
        neighbour.detach();
        wait_for_qdisc(&lab.n1, LINK, "parent 1:1 limit 3Mb", true);
        lab.probes(&[&lab.c1], service.internal()).reach(&["a1", "b1"]);
    }
    assert!(qdiscs(&lab.n1, LINK).contains("tbf 1: root"));
}

#[test]
fn a_rollback_serves_and_the_queue_it_leaves_is_cleaned_up() {
    for own in ways() {
        let (lab, service, _) = lab_with_policy(END_THE_CHAIN);
        let nobody = IpAddr::from([192, 0, 2, 255]);
        let observer = pin_policy(&lab.n1, "observer", nobody, END_THE_CHAIN);
        let _neighbour = Neighbour::attach(&lab.n1, LINK, &observer, Way::Filter);
        let before = lab.n1.sh("tc qdisc show");
        start(&lab, own);
        wait_for_qdisc(&lab.n1, LINK, "htb", true);
        lab.n1.stop(Signal::SIGTERM);
        lab.n1.start_release(&tools::released());
        lab.settle();
        assert_served_and_policed(&lab, &lab.c1, &service);
        clean_up(&lab.n1);
        assert_eq!(lab.n1.sh("tc qdisc show"), before);
        let filters =
            format!("for side in ingress egress; do tc filter show dev {LINK} $side; done");
        assert!(!lab.n1.sh(&filters).contains("weir"));
        assert!(!lab.n1.pins().exists());
    }
}

#[test]
fn the_queues_program_calls_no_redirect_helper() {
    let (lab, _, policy) = lab_with_policy(END_THE_CHAIN);
    let _neighbour = Neighbour::attach(&lab.n1, LINK, &policy, Way::Filter);
    let _hooks = hook_with_filters(&lab.n1, Sizes::SMALL);
    let index = lab.n1.enter(|| nix::net::if_::if_nametoindex(LINK)).unwrap();
    let redirects = |program: &str| {
        let pin = lab.n1.pin_dir().join(format!("hooks/{index}/{program}"));
        let code = lab.n1.sh(&format!("bpftool prog dump xlated pinned {}", pin.display()));
        let helpers = ["call bpf_redirect", "call bpf_clone_redirect"];
        code.lines().filter(|line| helpers.iter().any(|call| line.contains(call))).count()
    };
    assert!(redirects("weir_ingress") > 0);
    assert_eq!(redirects("weir_deferred"), 0);
}

#[test]
fn without_tcx_a_new_link_is_left_to_its_cni_and_then_shared() {
    let lab = Lab::builder().build();
    let (node, _hooks) = (&lab.n1, hook_with_filters(&lab.n1, Sizes::SMALL));
    for (device, is_shaped) in [("plain", false), ("shaped", true)] {
        let pod = node.bare_pod(device);
        let peer = pod.netns();
        node.ip(&format!("link add {device} up type veth peer name eth0 netns {}", peer.display()));
        let index = node.enter(|| nix::net::if_::if_nametoindex(device)).unwrap();
        let waiting = node.pins().join(format!("hooks/{index}/waiting"));
        eventually(|| Ok(waiting.metadata()?));
        if is_shaped {
            node.sh(&format!(
                "tc qdisc add dev {device} root handle 1: tbf rate 1gbit burst 1m limit 3m
                 tc qdisc add dev {device} ingress"
            ));
        }
        wait_for_qdisc(node, device, if is_shaped { "htb" } else { "clsact" }, true);
        eventually(|| {
            let filters = node.sh(&format!("tc filter show dev {device} ingress"));
            ensure!(filters.contains("weir_ingress") && !waiting.exists(), filters);
            Ok(())
        });
        // weir leaves the first priority free.
        node.sh(&format!(
            "tc filter add dev {device} ingress prio 1 protocol all u32 match u32 0 0"
        ));
    }
}

#[test]
fn without_tcx_a_pod_is_served_while_its_link_waits() {
    let lab = Lab::builder().build();
    let service = lab.service().backends(&[&lab.a1]).with_node_ports();
    lab.apply(&service);
    start(&lab, Way::Filter);
    lab.n1.stop(Signal::SIGTERM);
    // With the agent's sizes, its Services stay.
    let _hooks = hook_with_filters(&lab.n1, Sizes::default());
    let is_hooked = |link: &str| qdiscs(&lab.n1, link).contains("clsact");

    // On a slow machine the wait may be over too soon, and the next pod is tried.
    let mut names = (0..).map(|number| format!("new{number}"));
    let (link, held) = eventually(|| {
        let name = names.next().unwrap();
        let (pod, link) = (lab.add_pod(&lab.n1, &name), format!("veth-{name}"));
        let index = lab.n1.enter(|| nix::net::if_::if_nametoindex(link.as_str()))?;
        let waiting = lab.n1.pins().join(format!("hooks/{index}/waiting"));
        // Asking for a ClusterIP shows it to be a pod. No uplink sees a packet for a NodePort.
        lab.probes(&[&pod], service.internal()).get_through("a1");
        let probes = lab.probes(&[&pod], service.on(&lab.n1));
        probes.get_through("a1");
        let held = probes.hold();
        ensure!(waiting.exists() && !is_hooked(&link), "{link} did not wait");
        Ok((link, (pod, held)))
    });
    eventually(|| {
        let filters = lab.n1.sh(&format!("tc filter show dev {link} ingress"));
        ensure!(filters.contains("weir_ingress"), filters);
        Ok(())
    });
    held.1.are_intact();
}

/// Returns whether weir hooked the pod's link.
fn shape_a_pod_before_weir_has_filters() -> bool {
    let lab = Lab::builder().build();
    let pod = lab.n1.bare_pod("shaped");
    let outwards = lab.service().backends(&[&lab.a1, &lab.b1]);
    let inwards = lab.service().backends(&[&pod]).balancer(lab.n1.vip());
    lab.apply(&outwards);
    lab.apply(&inwards);
    start(&lab, Way::Filter);
    lab.n1.stop(Signal::SIGTERM);
    let link = Attachment::new(&lab.n1, &pod, lab.cni).bandwidth().node_devices()[0].to_owned();
    lab.serve(&pod, "shaped", pod.addresses, ECHO_PORT);
    let shown =
        || lab.n1.sh(&format!("tc qdisc show dev {link}; tc filter show dev {link} ingress"));

    // The second time, other programs take the place of the first ones.
    let [first, second] = [(); 2].map(|()| {
        let hooks = hook_with_filters(&lab.n1, Sizes::default());
        lab.probes(&[&pod], outwards.internal()).reach(&["a1", "b1"]);
        lab.probes(&[&lab.client, &lab.c1], inwards.external()).reach(&["shaped"]);
        let device = hooks.status().devices.into_iter().find(|it| it.name == link).unwrap();
        let (problems, shown) = (device.problems.concat(), shown());
        if problems.is_empty() {
            lab.probes(&[&lab.n1], inwards.external()).reach(&["shaped"]);
            let actions = shown.lines().filter(|line| line.contains("weir_ingress"));
            assert_eq!(actions.count(), 1, "{shown}");
            assert!(shown.find("weir_ingress") < shown.find("mirred"), "{shown}");
            assert_eq!(findings(&lab.n1), "");
        } else {
            assert!(problems.contains("CONFIG_NET_ACT_BPF"), "{problems}");
            assert!(!shown.contains("htb") && !shown.contains("weir"), "{shown}");
        }
        problems.is_empty()
    });
    assert_eq!(first, second);

    stdout_of(&mut lab.n1.weir(&["cleanup"]));
    let left = shown();
    assert!(left.contains("tbf") && left.contains("mirred"), "{left}");
    assert!(!left.contains("htb") && !left.contains("weir"), "{left}");
    lab.probes(&[&pod], lab.a1.addresses.port(ECHO_PORT)).reach(&["a1"]);
    first
}

#[test]
fn without_tcx_a_shaped_pod_is_served() {
    shape_a_pod_before_weir_has_filters();
}

#[test]
#[ignore = "needs CONFIG_NET_ACT_BPF"]
fn without_tcx_weir_runs_ahead_of_the_bandwidth_plugin() {
    assert!(shape_a_pod_before_weir_has_filters());
}
