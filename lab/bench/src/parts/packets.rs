//! What the node spends on a packet.

use weir_abi::Reason;

use super::{Entrant, control};
use crate::contender::Contender::{BareTc, BareXdp, Iptables, Nftables, Nothing, Weir, WeirXdp};
use crate::measure::{
    DSR_PACKET, FIRST_PACKET, FOREIGN_PACKET, LOCAL_PACKET, NEW_FLOWS, PACKET, POD_PACKET,
    TUNNEL_PACKET, TWO_CORES,
};
use crate::wire::{self, Route, Wire};
use crate::{Run, bare, cores};

pub fn measure(run: &mut Run) {
    let control = control();
    control.apply(&wire::service(&control));
    control.apply(&wire::local_service(&control));
    for service in wire::tunnelled_services(&control) {
        control.apply(&service);
    }
    let entrants = [Weir, WeirXdp, Nftables, Iptables, Nothing, BareTc, BareXdp].map(|contender| {
        let entrant = Entrant::new(contender, &control);
        let wire = Wire::new(&entrant.lab);
        entrant.start(&control);
        if [Weir, WeirXdp].contains(&contender) {
            wire.answer_hellos(&entrant.lab);
        }
        let link = match contender {
            BareTc => Some(Wire::attach_bare(&entrant.lab, bare::Hook::Tc)),
            BareXdp => Some(Wire::attach_bare(&entrant.lab, bare::Hook::Xdp)),
            _ => None,
        };
        (entrant, wire, link)
    });
    let (packets, flows) = (run.effort.packets, run.effort.new_flows);
    run.interleave(&entrants, |results, (entrant, wire, link)| {
        let mut add = |measure, value| results.add(measure, entrant.contender, None, value);
        let has_proxy = entrant.contender.proxy().is_some();
        let route = if has_proxy { Route::Balancer } else { Route::Routed };
        if entrant.contender != Nothing {
            add(PACKET, wire.later_packet(route, packets));
        }
        if [Weir, WeirXdp].contains(&entrant.contender) {
            for (measure, route) in [(TUNNEL_PACKET, Route::Tunnel), (DSR_PACKET, Route::Dsr)] {
                wire.claim(&entrant.lab, route);
                let before = entrant.lab.n1.total(Reason::Encapsulated);
                add(measure, wire.later_packet(route, packets));
                assert!(entrant.lab.n1.total(Reason::Encapsulated) - before >= packets as u64);
                Wire::assert_tracked(&entrant.lab, route);
            }
        }
        if has_proxy {
            add(LOCAL_PACKET, wire.later_packet(Route::LocalBalancer, packets));
            add(POD_PACKET, wire.later_packet(Route::FromPod, packets));
        } else if link.is_some() {
            // A bare redirect is the limit of every path.
            add(LOCAL_PACKET, wire.later_packet(route, packets));
        }
        if link.is_none() {
            add(FOREIGN_PACKET, wire.later_packet(Route::Routed, packets));
            let nanoseconds = wire.first_packet(route, flows);
            add(FIRST_PACKET, nanoseconds);
            add(NEW_FLOWS, 1e6 / nanoseconds);
        }
        if cores::all().len() > 1 {
            add(TWO_CORES, wire.two_cores(route, packets / 2));
        }
    });
}
