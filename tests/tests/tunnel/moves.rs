//! Open flows outlive a change of their entry node.

use std::io::Read;
use std::thread;
use std::time::Duration;

use anyhow::ensure;
use weir::dataplane::{Access, Maps};
use weir_abi::Reason;
use weir_tests::matrix::{everywhere, in_parallel, on_each_cni, with_and_without_xdp};
use weir_tests::parts::bird::{self, ANYCAST};
use weir_tests::raw::{Capture, Sender};
use weir_tests::{Addresses, Family, Part, Protocol, Signal, craft, eventually, request};

use super::*;

/// The lab's router drops whatever is sent back to these.
const NOBODY: Addresses = Addresses::new([10, 240, 0, 0], [0xfd00, 0x240, 0, 0, 0, 0, 0, 0]);

fn hashed(lab: &Lab, mode: &str, backends: &[&Host]) -> Service {
    let service = deploy(lab, service(lab, mode, backends).annotated("algorithm", "maglev"));
    tunnel::wait_for_peer(&lab.n2, true);
    service
}

/// One lab, as agents start slowly under emulation.
#[test]
fn smoke_the_tunnel_keeps_the_client_splits_packets_and_follows_a_move() {
    let lab = Lab::builder().xdp().start();
    for mode in MODES {
        let service =
            deploy(&lab, service(&lab, mode, &[&lab.b1]).annotated("algorithm", "maglev"));
        let probes = from_outside(&lab, &service);
        assert_client_is_seen(&probes, "b1");
        assert_client_is_seen(&probes.clone().sizes(5000, 5000), "b1");
        let held = probes.hold();
        for node in [&lab.n2, &lab.n1] {
            lab.route(service.external().addresses, node);
            held.are_intact();
        }
    }
}

#[test]
fn flows_outlive_a_move_of_the_address_and_its_return() {
    everywhere(|lab| {
        for mode in MODES {
            let service = hashed(lab, mode, &[&lab.a1, &lab.a2, &lab.b1, &lab.b2]);
            let mut held = hold_many(&from_outside(lab, &service), 8);
            for node in [&lab.n2, &lab.n1, &lab.n2] {
                lab.route(service.external().addresses, node);
                held.are_intact();
                held = held.and(hold_many(&from_outside(lab, &service), 2));
            }
        }
    });
}

#[test]
fn flows_outlive_a_move_at_each_step_of_a_rolling_update() {
    on_each_cni(|builder| {
        let lab = builder.start();
        let (old, new) = ([&lab.a1, &lab.b1], [&lab.b2, &lab.a2, &lab.c2, &lab.c1]);
        for (mode, ready, draining) in
            [("tunnel", 2, 0), ("dsr", 2, 1), ("tunnel", 4, 2), ("dsr", 4, 2)]
        {
            let service = hashed(&lab, mode, &old);
            let held = hold_many(&from_outside(&lab, &service), 12);
            let leaving = old[..draining].iter().map(|pod| pod.endpoint().terminating());
            let staying = old[draining..].iter().chain(&new[..ready]).map(|pod| pod.endpoint());
            let service = lab.deploy(service.endpoints(leaving.chain(staying)));
            for node in [&lab.n2, &lab.n1] {
                lab.route(service.external().addresses, node);
                held.are_intact();
            }
        }
    });
}

#[test]
fn an_ended_connection_on_the_same_ports_does_not_mislead_the_search() {
    let lab = Lab::builder().start();
    let service = deploy(&lab, service(&lab, "dsr", &[&lab.b1]).annotated("algorithm", "maglev"));
    let probes = from_outside(&lab, &service).only(Protocol::Tcp);
    let probes = Probes((6000..6008).flat_map(|port| probes.clone().source_port(port)).collect());
    for probe in &probes.0 {
        probe.hold().0.socket.set_linger(Some(Duration::ZERO)).unwrap();
    }
    let endpoints = [lab.b1.endpoint().terminating(), lab.a1.endpoint()];
    let service = lab.deploy(service.endpoints(endpoints));
    let held = probes.hold();
    lab.route(service.external().addresses, &lab.n2);
    held.are_intact();
}

#[test]
fn a_download_outlives_the_death_of_its_entry_node() {
    const SIZE: usize = 64 << 20;
    in_parallel(MODES, |mode| {
        let lab = Lab::builder().start();
        let service =
            deploy(&lab, service(&lab, mode, &[&lab.b1]).annotated("algorithm", "maglev"));
        let probes = from_outside(&lab, &service);
        let held = probes.hold();
        let start = |probe: weir_tests::Probe| {
            let flow = probe.timeout(Duration::from_secs(30)).connect().unwrap();
            flow.socket.send(&request(0, SIZE)).unwrap();
            (&flow.socket).read_exact(&mut vec![0; 1 << 20]).unwrap();
            flow
        };
        let downloads: Vec<_> = probes.only(Protocol::Tcp).into_iter().map(start).collect();
        lab.n1.stop(Signal::SIGKILL);
        lab.n1.ip("link set eth0 down");
        thread::scope(|scope| {
            for flow in &downloads {
                scope.spawn(|| (&flow.socket).read_exact(&mut vec![0; SIZE - (1 << 20)]).unwrap());
            }
            lab.route(service.external().addresses, &lab.n2);
        });
        held.are_intact();
    });
}

#[test]
fn no_connection_is_lost_when_bird_withdraws_a_node_under_load() {
    with_and_without_xdp(|builder| {
        let lab = builder.beside(&[Part::Bird]).start();
        let (mut lasting, mut brief, mut idle) = (Vec::new(), Vec::new(), Vec::new());
        for (mode, number) in MODES.into_iter().zip(1..) {
            let service =
                service(&lab, mode, &[&lab.a1, &lab.b1, &lab.b2]).balancer(ANYCAST.plus(number));
            let probes =
                from_outside(&lab, &deploy(&lab, service.annotated("algorithm", "maglev")));
            tunnel::wait_for_peer(&lab.n2, true);
            idle.push(hold_many(&probes, 10));
            lasting.extend(probes.0.iter().map(|probe| probe.hold().0.load()));
            brief.extend(probes.loads());
        }
        advance(&brief);
        assert!(lab.nodes().iter().all(|node| node.total(Reason::FlowClaimed) > 0));
        bird::withdraw(&lab, &lab.n1);
        advance(&brief);
        advance(&lasting);
        idle.iter().for_each(Flows::are_intact);
        assert_eq!([finish(lasting), finish(brief)], [[1; 8], [3; 8]]);
    });
}

#[test]
fn a_flood_leaves_no_entry_on_the_entry_node_and_draws_no_reset() {
    const FLOOD: u32 = 300;
    in_parallel([false, true], |xdp| {
        let lab = if xdp { Lab::builder().xdp() } else { Lab::builder() }.start();
        let sticky = lab.deploy(service(&lab, "dsr", &[&lab.b1]).affinity(60));
        let service = deploy(&lab, service(&lab, "dsr", &[&lab.b1]));
        // Resolves the neighbours, which XDP cannot.
        from_outside(&lab, &service).only(Protocol::Udp).are_answered_by("b1");
        let Maps { flows, affinity, .. } = Maps::open(&lab.n1.pins(), Access::ReadOnly).unwrap();
        let entries = flows.count().unwrap();
        for family in Family::ALL {
            let (target, before) = (service.vip(family), lab.n2.total(Reason::FlowOpened));
            let (sender, past_xdp) =
                (Sender::new(&lab.client, target.ip()), Capture::new(&lab.n1, "eth0"));
            for client in (0..FLOOD).map(|number| NOBODY.plus(number).at(family, 5000)) {
                sender.send(&craft::syn(client, target, &[]));
                sender.send(&craft::syn(client, sticky.vip(family), &[]));
                sender.send(&craft::udp(client, target, &request(0, 0)));
            }
            eventually(|| {
                let opened = lab.n2.total(Reason::FlowOpened) - before;
                ensure!(opened == 3 * u64::from(FLOOD), "{opened} flows were opened");
                Ok(())
            });
            let syn = craft::syn(NOBODY.plus(FLOOD - 1).at(family, 5000), target, &[]);
            let is_syn = |packet: &[u8]| {
                (packet.len() == syn.len() && packet.ends_with(&syn[family.pick(12, 8)..]))
                    .then_some(())
            };
            assert_eq!(past_xdp.find(Duration::ZERO, is_syn).is_none(), xdp);

            let (blind, at_pod) =
                (NOBODY.plus(FLOOD).at(family, 5001), Capture::new(&lab.b1, "eth0"));
            sender.send(&craft::syn(blind, target, &[]));
            let first_number = at_pod.expect("a SYN-ACK", |packet| {
                let tcp = packet.get(family.pick(20, 40)..)?;
                (tcp.get(2..4)? == blind.port().to_be_bytes())
                    .then(|| u32::from_be_bytes([tcp[4], tcp[5], tcp[6], tcp[7]]))
            });
            sender.send(&craft::tcp(blind, target, &[], |tcp| {
                (tcp.ack, tcp.acknowledgment_number) = (true, first_number.wrapping_add(1 << 16));
            }));

            let (stray, lost) = (lab.client.at(family, 5000), lab.n1.total(Reason::Unclaimed));
            let answers = Capture::new(&lab.client, "eth0");
            sender.send(&craft::tcp(stray, target, &[], |tcp| tcp.ack = true));
            eventually(|| {
                ensure!(lab.n1.total(Reason::Unclaimed) == lost + 1, "the stray is not counted");
                Ok(())
            });
            let from_frontend = |packet: &[u8]| {
                packet.get(family.pick(20, 40)..)?.starts_with(&[0, 80]).then_some(())
            };
            assert_eq!(answers.find(Duration::from_millis(100), from_frontend), None);
        }
        assert_eq!([flows.count().unwrap(), affinity.count().unwrap()], [entries, 0]);
    });
}
