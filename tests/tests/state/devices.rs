//! Following the node through netlink.

use std::fmt::Write;
use std::process::{Command, Stdio};

use anyhow::ensure;
use weir::host::{Follower, Snapshot};
use weir_abi::device_role;
use weir_tests::{Family, Lab, Node, Signal, eventually};

use crate::support::{hooks, index, maps, programs_on, serving};

#[track_caller]
fn wait_for(node: &Node, device: &str, role: u8, programs: &[&str]) {
    let (devices, index) = (maps(node).devices, index(node, device));
    eventually(|| {
        let found = (devices.get(&index)?.map(|device| device.role), programs_on(node, device));
        ensure!(found.0 == Some(role) && found.1 == programs, "{device} has {found:?}");
        Ok(())
    });
}

#[test]
fn hooks_follow_the_devices() {
    const ETHERNET: [&str; 2] = ["weir_egress", "weir_ingress"];
    let (lab, service) = serving(&[]);
    let (node, before) = (&lab.n1, hooks(&lab.n1));

    let pod = node.bare_pod("pod");
    node.ip(&format!("link add v0 type veth peer name eth0 netns {}", pod.netns().display()));
    wait_for(node, "v0", device_role::POD_LINK, &ETHERNET);
    node.ip("address add 198.18.0.1/24 dev v0");
    wait_for(node, "v0", device_role::UPLINK, &ETHERNET);
    node.ip("address flush dev v0\nlink add br9 type bridge\nlink set v0 master br9");
    wait_for(node, "v0", device_role::POD_LINK, &ETHERNET);
    wait_for(node, "br9", device_role::UNHOOKED, &[]);
    node.ip("tuntap add tun9 mode tun\nlink set tun9 up");
    wait_for(node, "tun9", device_role::UPLINK, &["weir_egress_l3", "weir_ingress_l3"]);

    let gone = index(node, "tun9");
    node.ip(&format!("link del tun9\nlink del br9\nlink set v0 netns {}", pod.netns().display()));
    eventually(|| {
        ensure!(hooks(node) == before && maps(node).devices.get(&gone)?.is_none(), "leftovers");
        Ok(())
    });

    // More notifications than the socket holds, with a new pod's among those that are lost.
    node.signal(Signal::SIGSTOP);
    node.ip(&(0..8000_u16).fold(String::new(), |mut lines, route| {
        let [high, low] = route.to_be_bytes();
        writeln!(lines, "route add 198.19.{high}.{low}/32 dev eth0").unwrap();
        lines
    }));
    let late = lab.add_pod(node, "late");
    node.signal(Signal::SIGCONT);
    wait_for(node, "veth-late", device_role::POD_LINK, &ETHERNET);
    late.tcp(service.cluster_ip(Family::V6)).answer();
}

#[test]
fn flows_are_told_when_a_path_changes() {
    let (lab, _) = serving(&[]);
    let runtime = maps(&lab.n1).runtime;
    lab.n1.ip("neigh add 198.18.0.9 lladdr 02:00:00:00:00:01 dev eth0");
    for change in [
        "neigh replace 198.18.0.9 lladdr 02:00:00:00:00:02 dev eth0",
        "route add 198.18.1.0/24 dev eth0",
        "rule add from 198.18.2.1 table 9",
        "link set eth0 mtu 1400",
    ] {
        let before = runtime.only().unwrap().generation;
        lab.n1.ip(change);
        eventually(|| {
            ensure!(runtime.only()?.generation != before, "`{change}` went unnoticed");
            Ok(())
        });
    }
}

fn describe(host: &Snapshot) -> Vec<String> {
    let device = |link: &weir::host::Link| {
        let addresses = host.addresses(link.index).iter().filter(|address| address.global);
        let mut addresses: Vec<_> = addresses.map(|one| (one.network, one.secondary)).collect();
        addresses.sort();
        let routes: Vec<_> = host.routes(link.index).map(|(route, _)| route).collect();
        let local: Vec<_> = host.local_prefixes(link.index).collect();
        format!("{} {} {:?} {addresses:?} {routes:?} {local:?}", link.name, link.up, link.master)
    };
    host.links().map(device).collect()
}

fn random_change(random: &mut fastrand::Rng) -> String {
    let (device, n) = (format!("d{}", random.u8(..3)), random.u8(..3));
    let verb = ["add", "replace", "del"][random.usize(..3)];
    match random.u8(..16) {
        0 | 1 => format!("link add {device} up type veth peer name {device}p"),
        2 => format!("link del {device}"),
        3 => format!("link set {device} down"),
        4 | 5 => format!("link set {device} up"),
        6 => format!("link set {device} {}", ["master br9", "nomaster"][random.usize(..2)]),
        7 | 8 => format!("address {verb} 198.18.{n}.{}/24 dev {device}", random.u8(1..3)),
        9 => format!("address {verb} fd18:{n}::1/64 dev {device} nodad"),
        10 => format!("route {verb} 198.19.{n}.0/24 dev {device}"),
        11 => format!("route {verb} fd19::{n}/128 dev {device}"),
        12 => format!("route {verb} default via 198.18.{n}.9"),
        13 => format!("route {verb} local 198.19.{n}.128/25 dev {device}"),
        14 => format!("route {verb} local fd19:{n}::/64 dev {device}"),
        _ => format!("route {verb} 198.19.9.9/32 nexthop dev d0 nexthop dev {device}"),
    }
}

#[test]
fn following_comes_to_what_a_fresh_dump_shows() {
    let lab = Lab::builder().build();
    let host = lab.n1.bare_pod("scratch");
    host.ip("link add br9 type bridge");
    let mut random = fastrand::Rng::with_seed(7);
    host.enter(|| {
        let mut follower = Follower::open().unwrap();
        for _ in 0..40 {
            let changes = [(); 6].map(|()| random_change(&mut random)).join("\n");
            // Many of the changes make no sense at the time, and are refused.
            let script = format!("echo '{changes}' | ip -force -batch -");
            Command::new("sh").args(["-c", &script]).stderr(Stdio::null()).status().unwrap();
            eventually(|| {
                follower.catch_up()?;
                let (cached, fresh) = (describe(follower.snapshot()), describe(&Snapshot::read()?));
                ensure!(cached == fresh, "after {changes}:\n{cached:#?}\nbut {fresh:#?}");
                Ok(())
            });
        }
    });
}

#[test]
fn only_the_local_table_makes_a_prefix_local() {
    let lab = Lab::builder().build();
    let host = lab.n1.bare_pod("scratch");
    host.ip("link set lo up");
    host.enter(|| {
        let mut follower = Follower::open().unwrap();
        let mut after = |change: &str| {
            host.ip(change);
            follower.catch_up().unwrap();
            follower.snapshot().local_prefixes(1).map(|it| it.to_string()).collect::<Vec<_>>()
        };
        assert_eq!(after("route add local default dev lo table 100"), ["127.0.0.0/8"]);
        assert_eq!(after("route add local fd19::/64 dev lo"), ["127.0.0.0/8", "fd19::/64"]);
        assert_eq!(after("route del local fd19::/64 dev lo"), ["127.0.0.0/8"]);
    });
}
