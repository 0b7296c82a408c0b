//! What goes wrong. Each fault waits until weir has recovered from it.

use std::time::Duration;
use std::{fs, thread};

use anyhow::ensure;
use fastrand::Rng;
use weir::dataplane::{Access, Maps};
use weir_abi::names::program;
use weir_abi::{Address, BackendKey, Counter};
use weir_lab::raw::Sender;
use weir_lab::{Addresses, Family, Host, Node, Signal, craft, eventually};

use super::traffic::Traffic;
use super::world::{PENDING_FLOWS, World};

/// Only the first node's agent is ever stopped, so that leaks can build up in the second's.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Fault {
    Kill,
    Restart,
    /// The API server dies, and the agent is killed and started while it is away.
    ApiOutage,
    /// The API server's connections stay open, and say nothing.
    ApiSilence,
    ServiceChurn,
    PodChurn,
    DetachedHook,
    EditedMap,
    Flood,
}

impl Fault {
    pub const ROUND: [Self; 12] = [
        Self::Kill,
        Self::Kill,
        Self::Kill,
        Self::Restart,
        Self::ApiOutage,
        Self::ApiSilence,
        Self::ServiceChurn,
        Self::ServiceChurn,
        Self::PodChurn,
        Self::DetachedHook,
        Self::EditedMap,
        Self::Flood,
    ];

    pub fn inject(self, world: &mut World, traffic: &Traffic, rng: &mut Rng) {
        match self {
            Self::Kill => kill(world, rng),
            Self::Restart => {
                world.lab.n1.stop(Signal::SIGTERM);
                world.roll(rng);
                world.replace_a_service(rng);
                world.lab.n1.start(&[]);
            }
            Self::ApiOutage => {
                let (api, node) = (world.lab.cluster.api(), &world.lab.n1);
                api.stop();
                node.stop(Signal::SIGKILL);
                node.launch(&[]);
                pause(rng, 2000);
                api.start();
            }
            Self::ApiSilence => {
                world.lab.cluster.api().signal(Signal::SIGSTOP);
                pause(rng, 4000);
                world.lab.cluster.api().signal(Signal::SIGCONT);
            }
            Self::ServiceChurn => (0..6).for_each(|_| {
                world.replace_a_service(rng);
                world.roll(rng);
            }),
            Self::PodChurn => world.lab.nodes().into_iter().for_each(add_link),
            Self::DetachedHook => detach(world, rng),
            Self::EditedMap => edit(world, rng),
            Self::Flood => flood(world, traffic, rng),
        }
    }
}

fn pause(rng: &mut Rng, longest_ms: u64) {
    thread::sleep(Duration::from_millis(rng.u64(..longest_ms)));
}

/// Once while the agent applies a change, and once while it starts.
fn kill(world: &mut World, rng: &mut Rng) {
    world.roll(rng);
    world.lab.n1.stop(Signal::SIGKILL);
    world.roll(rng);
    let node = &world.lab.n1;
    node.launch(&[]);
    pause(rng, 1500);
    node.assert_running();
    node.restart(Signal::SIGKILL);
}

fn index_of(node: &Host, device: &str) -> u32 {
    node.enter(|| nix::net::if_::if_nametoindex(device)).expect("the device exists")
}

fn add_link(node: &Node) {
    let pod = node.bare_pod("new");
    node.ip(&format!(
        "link add veth-new up type veth peer name eth0 netns {}
         route add 198.19.0.1/32 dev veth-new",
        pod.netns().display()
    ));
    pod.ip("link set eth0 up");
    let hooks = node.pins().join(format!("hooks/{}", index_of(node, "veth-new")));
    eventually(|| Ok(hooks.join(program::INGRESS).metadata()?));
    node.ip("link del veth-new");
}

fn detach(world: &World, rng: &mut Rng) {
    let which = rng.usize(..2);
    let (node, victim) = (world.lab.nodes()[which], &world.victims[which]);
    let pod_link = index_of(node, &format!("veth-{}", victim.name));
    // tc stands in for XDP, so the loaded uplink can lose that hook.
    let pins = [(pod_link, program::INGRESS), (index_of(node, "eth0"), program::XDP)]
        .map(|(device, program)| node.pins().join(format!("hooks/{device}/{program}")));
    for pin in &pins {
        fs::remove_file(pin).expect("the hook is pinned");
    }
    eventually(|| pins.iter().try_for_each(|pin| Ok(pin.metadata().map(drop)?)));
    for probe in world.lab.probes(&[victim], world.victim_service.internal()) {
        probe.reaches(&["v1", "v2"]);
    }
}

fn edit(world: &World, rng: &mut Rng) {
    let node = world.lab.nodes()[rng.usize(..2)];
    let maps = Maps::open(&node.pins(), Access::ReadWrite).expect("the maps are pinned");
    let address = Address::from(world.victim_service.cluster_ip(Family::V4).ip());
    let (key, frontend) = (maps.frontends.entries().flatten())
        .find(|(key, _)| key.address == address)
        .expect("the Service is programmed");
    let backend = BackendKey { set: frontend.cluster_set, slot: 0, reserved: 0 };
    let stray = BackendKey { set: rng.u64(1..), ..backend };
    let value = maps.backends.take(&backend).ok().flatten().expect("the set has a backend");
    maps.backends.put(&stray, &value).expect("the map has room");
    maps.frontends.delete(&key).expect("the map is writable");
    eventually(|| {
        ensure!(maps.frontends.get(&key)? == Some(frontend), "the frontend is still missing");
        ensure!(maps.backends.get(&backend)? == Some(value), "the backend is still missing");
        ensure!(maps.backends.get(&stray)?.is_none(), "the stray entry is still there");
        Ok(())
    });
}

/// Twice what the flow table holds, from addresses that the lab's router discards.
/// A flood may cost a flow that is just opening, so only held flows are asked while it lasts.
fn flood(world: &World, traffic: &Traffic, rng: &mut Rng) {
    const SOURCES: Addresses = Addresses::new([198, 18, 0, 0], [0x2001, 0xdb8, 0xf, 0, 0, 0, 0, 0]);
    let (lab, family) = (&world.lab, if rng.bool() { Family::V4 } else { Family::V6 });
    let node = lab.nodes()[rng.usize(..2)];
    let target = world.victim_service.node_port(node, family);
    let sender = Sender::new(&lab.client, target.ip());
    let _held = traffic.hold_new_flows();
    let before = node.counter(Counter::FlowOpened);
    for count in 0..10 * PENDING_FLOWS {
        let source = SOURCES.plus(count).at(family, rng.u16(1024..));
        sender.send(&if rng.bool() {
            craft::syn(source, target, &[])
        } else {
            craft::udp(source, target, b"flood")
        });
        // The lab's links have short queues, and must not lose the held flows' datagrams.
        if count % 32 == 0 {
            thread::sleep(Duration::from_millis(1));
        }
    }
    let opened = node.counter(Counter::FlowOpened) - before;
    assert!(opened > 2 * u64::from(PENDING_FLOWS), "the flood opened only {opened} flows");
}
