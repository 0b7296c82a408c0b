//! Each way that a flow can travel.

use weir_abi::frontend_kind;
use weir_tests::rig::packet::{FIN, RST};

use super::*;

#[test]
fn a_local_backend_is_reached_through_the_stack_with_the_clients_address() {
    each(ALL, |rig, sites, protocol| {
        rig.serve(protocol, sites.frontend, &[sites.local_pod], local_policy);
        let sent = Packet::first(protocol, sites.client, sites.frontend);
        let received = sent.clone().to(sites.local_pod);
        arrives(rig, &sent).is(Action::Pass, &received.bytes());
        rig.run(Hook::Egress, Link::Pod, &received.bytes()).is(Action::Pass, &received.bytes());
        let answer = received.answer().bytes();
        rig.run(Hook::Ingress, Link::Pod, &answer).is(Action::Pass, &answer);
        leaves(rig, &received.answer()).is(Action::Pass, &sent.answer().bytes());
    });
}

#[test]
fn the_source_is_translated_on_the_way_out_of_the_stack() {
    each(ALL, |rig, sites, protocol| {
        rig.serve(protocol, sites.frontend, &[sites.local_pod], |_| {});
        let sent = Packet::first(protocol, sites.client, sites.frontend);
        let inside = sent.clone().to(sites.local_pod);
        arrives(rig, &sent).is(Action::Pass, &inside.bytes());
        let out = rig.run(Hook::Egress, Link::Pod, &inside.bytes());
        let received = inside.clone().from(out.masqueraded_as(sites.gateway));
        out.is(Action::Pass, &received.bytes());
        let back = rig.run(Hook::Ingress, Link::Pod, &received.answer().bytes());
        back.is(Action::Pass, &inside.answer().bytes());
        leaves(rig, &inside.answer()).is(Action::Pass, &sent.answer().bytes());
    });
}

#[test]
fn smoke_a_remote_backend_is_reached_directly() {
    each(ALL, |rig, sites, protocol| {
        let (sent, received) = establish_direct(rig, sites, protocol);
        rig.age_flows(-1000);
        for (before, after) in
            [(sent.clone(), received.clone()), (received.answer(), sent.answer())]
        {
            let outcome = arrives(rig, &before.then(ACK).sized(333));
            outcome.is(Action::Redirect, &after.then(ACK).sized(333).hopped().bytes());
            assert_eq!(
                outcome.link_addresses[..],
                [Link::NEIGHBOUR, Link::Uplink.address()].concat()
            );
        }
    });
}

#[test]
fn forward_stack_sends_a_remote_backends_packets_up() {
    each(ALL, |rig, sites, protocol| {
        rig.configure(|config| config.forward_direct = 0);
        rig.serve(protocol, sites.frontend, &[sites.remote_pod], |_| {});
        let sent = Packet::first(protocol, sites.client, sites.frontend);
        let inside = sent.clone().to(sites.remote_pod);
        arrives(rig, &sent).is(Action::Pass, &inside.bytes());
        leaves(rig, &inside).masqueraded_as(sites.node);
    });
}

#[test]
fn xdp_forwards_what_tc_would() {
    each(&[TCP, UDP], |rig, sites, protocol| {
        let (sent, received) = establish_direct(rig, sites, protocol);
        rig.age_flows(-1000);
        for packet in [sent.then(ACK), received.answer().then(ACK).sized(1001)] {
            let by_xdp = rig.run(Hook::Xdp, Link::Uplink, &packet.bytes());
            let by_tc = arrives(rig, &packet);
            by_xdp.is(Action::Redirect, &by_tc.bytes);
            assert_eq!(by_xdp.link_addresses, by_tc.link_addresses);
            assert_eq!(by_xdp.counted, [Reason::Xdp]);
        }
    });
}

#[test]
fn xdp_leaves_untouched_what_it_cannot_finish() {
    each(&[TCP], |rig, sites, protocol| {
        let (sent, _) = establish_direct(rig, sites, protocol);
        rig.age_flows(-1000);
        let passes = |bytes: &[u8]| rig.run(Hook::Xdp, Link::Uplink, bytes).is(Action::Pass, bytes);
        let (mut last_hop, mut options) = (sent.then(ACK), sent.then(ACK));
        (last_hop.ip.hop_limit, options.ip.options) = (1, true);
        let stranger = sent.clone().from(sites.client_pod);
        let closing = [sent.then(FIN | ACK), sent.then(RST)];
        for packet in
            [last_hop, options, stranger, sent.then(ACK).sized(1490)].iter().chain(&closing)
        {
            passes(&packet.bytes());
        }
        passes(&sent.then(ACK).sized(100).fragments(64)[0]);
        rig.dataplane.runtime().bump_generation();
        passes(&sent.then(ACK).bytes());
    });
}

#[test]
fn a_pod_that_reaches_itself_is_hairpinned() {
    each(ALL, |rig, sites, protocol| {
        rig.serve(protocol, sites.frontend, &[sites.local_pod], |frontend| {
            frontend.kind = frontend_kind::CLUSTER_IP;
        });
        let sent = Packet::first(protocol, (sites.local_pod.ip(), 40_000).into(), sites.frontend);
        let turned = rig.run(Hook::Ingress, Link::Pod, &sent.bytes());
        let received = sent.clone().from(turned.masqueraded_as(sites.frontend)).to(sites.local_pod);
        turned.is(Action::Redirect, &received.bytes());
        assert_eq!(turned.link_addresses[..], [Link::NEIGHBOUR, Link::Pod.address()].concat());
        let back = rig.run(Hook::Ingress, Link::Pod, &received.answer().bytes());
        back.is(Action::Redirect, &sent.answer().bytes());
    });
}

#[test]
fn the_nodes_own_packets_are_routed_again_and_their_replies_redirected_to_ingress() {
    each(ALL, |rig, sites, protocol| {
        rig.serve(protocol, sites.frontend, &[sites.local_pod], |_| {});
        let sent = Packet::first(protocol, sites.node, sites.frontend);
        let out = leaves(rig, &sent);
        let received = sent.clone().from(out.masqueraded_as(sites.gateway)).to(sites.local_pod);
        out.is(Action::Redirect, &received.bytes());
        let back = rig.run(Hook::Ingress, Link::Pod, &received.answer().bytes());
        back.is(Action::Redirect, &sent.answer().bytes());
        assert_eq!(back.link_addresses[..6], Link::Uplink.address());
    });
}

#[test]
fn traffic_that_is_no_services_passes_and_leaves_no_flow() {
    each(ALL, |rig, sites, protocol| {
        rig.serve(protocol, sites.frontend, &[sites.remote_pod], |_| {});
        let other_port = SocketAddr::new(sites.frontend.ip(), 81);
        for destination in [sites.remote_pod, sites.other_frontend, other_port] {
            let packet = Packet::first(protocol, sites.client, destination);
            for outcome in [arrives(rig, &packet), leaves(rig, &packet)] {
                outcome.is(Action::Pass, &packet.bytes());
                assert_eq!(outcome.counted, []);
            }
        }
        assert_eq!(rig.flows(), []);
    });
}

#[test]
fn flows_that_would_become_identical_get_different_ports() {
    each(ALL, |rig, sites, protocol| {
        let from_pod = |packet: &Packet| rig.run(Hook::Ingress, Link::Pod, &packet.bytes());
        for frontend in [sites.frontend, sites.other_frontend] {
            rig.serve(protocol, frontend, &[sites.remote_pod], local_policy);
        }
        let orders = [
            [sites.frontend, sites.other_frontend, sites.remote_pod],
            [sites.remote_pod, sites.frontend, sites.other_frontend],
        ];
        for (port, order) in (50_000..).zip(orders) {
            let client = SocketAddr::new(sites.client_pod.ip(), port);
            let sent = order.map(|destination| Packet::first(protocol, client, destination));
            let sources = sent.each_ref().map(|packet| from_pod(packet).source());
            assert_eq!(sources[0], client);
            assert!(sources[1] != client && sources[2] != client && sources[1] != sources[2]);
            for (sent, source) in sent.iter().zip(sources) {
                let answer = sent.clone().from(source).to(sites.remote_pod).answer();
                rig.run(Hook::Egress, Link::Pod, &answer.bytes())
                    .is(Action::Pass, &sent.answer().bytes());
            }
        }
    });
}

#[test]
fn a_closed_flow_gives_its_tuple_to_a_direct_connection() {
    each(&[TCP], |rig, sites, protocol| {
        rig.serve(protocol, sites.frontend, &[sites.local_pod], local_policy);
        let first = Packet::first(protocol, sites.client, sites.frontend);
        arrives(rig, &first);
        arrives(rig, &first.then(RST));
        let direct = first.to(sites.local_pod);
        arrives(rig, &direct).is(Action::Pass, &direct.bytes());
        leaves(rig, &direct.answer()).is(Action::Pass, &direct.answer().bytes());
    });
}

#[test]
fn answers_to_the_nodes_datagrams_from_a_frontends_port_reach_the_node() {
    each(&[UDP], |rig, sites, protocol| {
        let node_port = weir_tests::rig::node_port(sites.node.ip(), 30_080);
        for frontend in [node_port, (sites.node.ip(), 5060).into()] {
            rig.serve(protocol, frontend, &[sites.local_pod], local_policy);
            let own =
                Packet::first(protocol, (sites.node.ip(), frontend.port()).into(), sites.client);
            leaves(rig, &own).is(Action::Pass, &own.bytes());
            arrives(rig, &own.answer()).is(Action::Pass, &own.answer().bytes());
            let stranger = own.answer().from((sites.client.ip(), 40_001).into());
            assert_eq!(arrives(rig, &stranger).destination(), sites.local_pod);
        }
    });
}

#[test]
fn a_probe_from_a_frontends_own_address_and_port_gets_its_reply() {
    each(ALL, |rig, sites, protocol| {
        for frontend in [sites.frontend, sites.other_frontend] {
            rig.serve(protocol, frontend, &[sites.local_pod], local_policy);
        }
        let probe = Packet::first(protocol, sites.other_frontend, sites.frontend);
        arrives(rig, &probe);
        let answer = probe.clone().to(sites.local_pod).answer();
        rig.run(Hook::Ingress, Link::Pod, &answer.bytes()).is(Action::Pass, &answer.bytes());
        leaves(rig, &answer).is(Action::Pass, &probe.answer().bytes());
    });
}
