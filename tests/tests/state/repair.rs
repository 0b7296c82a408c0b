//! Something else detaches a program, removes a qdisc or a pin, or edits a map.

use anyhow::ensure;
use weir::dataplane::{Mechanism, Options, Sizes, Target};
use weir::host::{Hooks, Settings};
use weir_abi::names;
use weir_tests::{Family, Lab, Node, Signal, eventually, stdout_of};

use crate::support::{Traffic, hooks, index, maps, open, probes, programs_on, serving};

#[track_caller]
fn wait_for_repairs(node: &Node, count: u32) {
    eventually(|| {
        let repairs = node.metrics().sum("weir_repairs_total", &[]);
        ensure!(repairs >= f64::from(count), "{repairs} repairs");
        Ok(())
    });
}

#[test]
fn detached_programs_and_edited_maps_are_repaired_and_counted() {
    let (lab, service) = serving(&["--xdp=eth0"]);
    let (node, maps) = (&lab.n1, maps(&lab.n1));
    let (uplink, config) = (index(node, "eth0"), maps.config.only().unwrap());
    let (held, _) = lab.client.tcp(service.vip(Family::V4)).hold();

    let hook_pins = node.pin_dir().join("hooks");
    for hook in [format!("{uplink}/weir_xdp"), "cgroup/weir_connect4".to_owned()] {
        node.sh(&format!("bpftool link detach pinned {}", hook_pins.join(hook).display()));
    }
    let pod_hook = format!("hooks/{}/weir_ingress", index(node, "veth-c1"));
    if node.sh("tc qdisc show dev veth-c1").contains("clsact") {
        node.sh("tc filter del dev veth-c1 ingress");
    } else {
        std::fs::remove_file(node.pins().join(pod_hook)).unwrap();
    }
    std::fs::remove_file(node.map_pin(names::FLOWS)).unwrap();
    maps.devices.delete(&uplink).unwrap();
    maps.config.put(&0, &weir_abi::Config { host_netns: 1, ..config }).unwrap();

    wait_for_repairs(node, 6);
    assert_eq!(maps.config.only().unwrap(), config);
    assert_eq!(crate::support::maps(node).flows.raw().id(), maps.flows.raw().id());
    assert_eq!(programs_on(node, "eth0"), ["weir_egress", "weir_ingress", "weir_xdp"]);
    assert!(hooks(node).iter().all(|hook| hook.attached));
    for probe in probes(&lab, &service) {
        probe.answer();
    }
    held.ask().unwrap();
}

/// Hooks the node as a kernel before 6.6 would, and returns each device's problems.
fn hook_with_clsact(node: &Node) -> Vec<(String, Vec<String>)> {
    node.enter(|| {
        let options = Options { sizes: Sizes::SMALL, force_clsact: true, ..Options::default() };
        let settings =
            Settings { cgroup_root: Some(node.cgroup_root().into()), ..Settings::default() };
        let devices = Hooks::start(open(node, &options), settings).unwrap().status().devices;
        let troubled = devices.into_iter().filter(|device| !device.problems.is_empty());
        troubled.map(|device| (device.name, device.problems)).collect()
    })
}

#[test]
fn clsact_filters_share_their_qdisc_and_are_replaced_in_place() {
    let lab = Lab::builder().build();
    let node = &lab.n1;
    node.sh("ip link add up0 up type veth peer name up1
             ip address add 198.18.0.1/24 dev up0
             tc qdisc add dev up0 ingress
             tc qdisc add dev eth0 clsact
             tc filter add dev eth0 ingress pref 1 protocol ip u32 match ip dport 9 0xffff");
    let problems = hook_with_clsact(node);
    assert!(matches!(&problems[..], [(name, _)] if name == "up0"), "{problems:?}");
    assert!(problems[0].1[0].contains("`ingress` qdisc"), "{problems:?}");

    let service = lab.service().backends(&[&lab.a1, &lab.b1]).balancer(node.vip());
    lab.apply(&service);
    node.start(&[]);
    lab.settle();
    let traffic = Traffic::held_and_new(&lab, &service);
    node.restart(Signal::SIGKILL);
    lab.settle();
    traffic.finish();
    let uplink = Target::Device(index(node, "eth0"));
    let on_uplink = hooks(node).into_iter().filter(|hook| hook.target == uplink);
    assert_eq!(on_uplink.map(|hook| hook.mechanism).collect::<Vec<_>>(), [Mechanism::Clsact; 2]);
    assert_eq!(node.sh("tc filter show dev eth0 ingress").matches("direct-action").count(), 1);

    node.sh("tc qdisc del dev veth-c1 clsact");
    wait_for_repairs(node, 2);
    lab.c1.tcp(service.cluster_ip(Family::V4)).answer();

    node.stop(Signal::SIGTERM);
    stdout_of(&mut node.weir(&["cleanup"]));
    let (qdiscs, filters) = (node.sh("tc qdisc show"), node.sh("tc filter show dev eth0 ingress"));
    assert_eq!((qdiscs.matches("clsact").count(), qdiscs.matches("ingress").count()), (1, 1));
    assert!(filters.contains("u32") && !filters.contains("bpf"), "{filters}");
}

#[test]
fn cleanup_finds_filters_whose_pins_are_lost() {
    let lab = Lab::builder().build();
    assert_eq!(hook_with_clsact(&lab.n1), []);
    std::fs::remove_dir_all(lab.n1.pins()).unwrap();
    assert!(stdout_of(&mut lab.n1.weir(&["cleanup"])).starts_with("Removed 9 hooks"));
    assert_eq!(lab.n1.sh("tc filter show dev eth0 ingress; tc filter show dev eth0 egress"), "");
}
