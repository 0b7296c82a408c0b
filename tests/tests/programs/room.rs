//! What happens when a table is full.

use std::collections::BTreeSet;

use weir::dataplane::{Sizes, SweepStats, now, sweep_once};
use weir_abi::state;

use super::*;

const ROOM: u16 = 256;

fn small() -> (Rig, Sites) {
    let half = u32::from(ROOM / 2);
    let sizes = Sizes { flows: half, pending_flows: half, affinity: 8, ..Sizes::SMALL };
    (Rig::with_sizes(sizes), Sites::of(Family::V4))
}

fn count_in(rig: &Rig, wanted: u8) -> usize {
    states(rig).into_iter().filter(|state| *state == wanted).count() / 2
}

fn establish(rig: &Rig, sites: &Sites, port: u16) {
    establish_direct(rig, &Sites { client: (sites.client.ip(), port).into(), ..*sites }, TCP);
}

#[test]
fn a_flood_evicts_only_its_own_flows_and_each_is_counted() {
    let (rig, sites) = small();
    rig.serve(UDP, sites.frontend, &[sites.remote_pod], |_| {});
    for port in 1..=10 {
        establish(&rig, &sites, port);
        let query = from_port(&sites, UDP, port);
        let received = query.clone().from(arrives(&rig, &query).source()).to(sites.remote_pod);
        arrives(&rig, &received.answer());
    }
    for port in 1000..3000 {
        assert_eq!(arrives(&rig, &from_port(&sites, UDP, port)).action, Action::Redirect);
    }
    assert_eq!([state::ESTABLISHED, state::REPLIED].map(|it| count_in(&rig, it)), [10, 10]);
    let evicted = rig.maps().total(Reason::EvictedUnanswered).unwrap();
    assert_eq!(evicted, 2020 - u64::from(ROOM));
    establish(&rig, &sites, 11);
}

#[test]
fn a_flow_does_not_evict_itself_to_be_masqueraded() {
    let (rig, sites) = small();
    rig.serve(UDP, sites.frontend, &[sites.local_pod], |_| {});
    for port in 1..=2000 {
        let query = from_port(&sites, UDP, port);
        let inside = query.clone().to(sites.local_pod);
        arrives(&rig, &query).is(Action::Pass, &inside.bytes());
        let source = rig.run(Hook::Egress, Link::Pod, &inside.bytes()).source();
        rig.run(Hook::Ingress, Link::Pod, &inside.clone().from(source).answer().bytes());
        leaves(&rig, &inside.answer()).is(Action::Pass, &query.answer().bytes());
    }
    assert_eq!(rig.maps().total(Reason::EvictedUnanswered).unwrap(), 0);
}

#[test]
fn a_table_of_established_flows_refuses_the_next() {
    let (rig, sites) = small();
    (1..=ROOM).for_each(|port| establish(&rig, &sites, port));
    arrives(&rig, &from_port(&sites, TCP, 1000)).is_dropped(Reason::FlowNotStored);
    assert_eq!(count_in(&rig, state::ESTABLISHED), usize::from(ROOM));
}

#[test]
fn the_garbage_collector_offers_older_flows_for_eviction() {
    let (rig, sites) = small();
    rig.serve(UDP, sites.frontend, &[sites.remote_pod], |_| {});
    for port in 1..=ROOM {
        arrives(&rig, &from_port(&sites, UDP, port));
    }
    // More than there are candidates, so each sweep must offer those that are left.
    let mut stats = SweepStats::default();
    for port in 1..=ROOM * 5 / 8 {
        sweep_once(&rig.dataplane, now, &mut stats).unwrap();
        establish(&rig, &sites, port);
    }
}

#[test]
fn a_client_that_affinity_has_no_room_for_evicts_nobody_and_keeps_its_backend() {
    let (rig, sites) = small();
    let backends: Vec<_> =
        (1..=5).map(|port| SocketAddr::new(sites.remote_pod.ip(), port)).collect();
    rig.serve(TCP, sites.frontend, &backends, |frontend| frontend.affinity_timeout = 100_000);
    let backends_from = |port| -> Vec<_> {
        let client = |number| SocketAddr::from(([198, 51, 100, number], port));
        let syn = |number| Packet::first(TCP, client(number), sites.frontend);
        (1..=40).map(|number| arrives(&rig, &syn(number)).destination()).collect()
    };
    let first = backends_from(1);
    assert_eq!(first[8..].iter().collect::<BTreeSet<_>>().len(), 5);
    assert_eq!(backends_from(2), first);
    assert_eq!(rig.maps().total(Reason::AffinityFull).unwrap(), 2 * 32);

    // Nor do they move once there is room.
    let remembered: Vec<_> = rig.maps().affinity.entries().map(|entry| entry.unwrap().0).collect();
    rig.maps().affinity.delete_all(&remembered).unwrap();
    assert_eq!(backends_from(3)[8..], first[8..]);
}
