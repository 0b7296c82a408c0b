//! The deliberate differences that a probe can see. `docs/differences.md` gives their reasons.

use std::net::SocketAddr;

use weir_lab::{Failure, Protocol, Proxy, addresses};

use super::question::{Client, Frontend, Outcome, Question};
use super::setup::Setup;

/// An outcome under each proxy, for one question.
pub struct Pair<'a> {
    pub setup: &'a Setup,
    pub question: Question,
    /// The Service has the question's family.
    pub has_family: bool,
    pub target: SocketAddr,
    pub kube_proxy: &'a Outcome,
    pub weir: &'a Outcome,
}

pub struct Known {
    /// As the page spells it.
    pub name: &'static str,
    pub explains: fn(&Pair) -> bool,
}

pub const KNOWN: &[Known] = &[
    Known { name: "A backend that calls itself", explains: calls_itself },
    Known { name: "The node's own source address", explains: source_of_the_route },
    Known { name: "The node's own failed datagrams", explains: not_permitted },
    Known { name: "The node and an empty external address", explains: refused_before_leaving },
    Known { name: "A NodePort on an address that is left out", explains: dropped_everywhere },
    Known { name: "Health checks with ranges of one family", explains: one_listener_lost },
    Known { name: "Health checks of a single-stack Service", explains: checked_in_other_family },
];

fn calls_itself(pair: &Pair) -> bool {
    let (Outcome::Answer { by: theirs, .. }, Outcome::Answer { by, source }) =
        (pair.kube_proxy, pair.weir)
    else {
        return false;
    };
    let is_itself = pair.question.client == Client::BackendPod && by.starts_with("a1");
    is_itself && by == theirs && *source == pair.target.ip()
}

/// What is translated in its socket takes its source from the route to the backend.
fn source_of_the_route(pair: &Pair) -> bool {
    let (Outcome::Answer { by: theirs, source: expected }, Outcome::Answer { by, source }) =
        (pair.kube_proxy, pair.weir)
    else {
        return false;
    };
    let Some(node) = pair.question.client.node() else { return false };
    let pods = addresses::pod_network(node);
    let own = [addresses::node(node), pods, pods.plus(1)].map(|it| it.ip(pair.question.family));
    by == theirs && own.contains(expected) && own.contains(source)
}

fn not_permitted(pair: &Pair) -> bool {
    pair.question.client.node().is_some()
        && pair.question.protocol == Protocol::Udp
        && *pair.kube_proxy == Outcome::Failed(Failure::Os(libc::EPERM))
        && matches!(pair.weir, Outcome::Refused | Outcome::Silence)
}

fn refused_before_leaving(pair: &Pair) -> bool {
    use Frontend::{Balancer, ExternalIp, MovedBalancer};
    pair.setup.mode == Proxy::Iptables
        && pair.question.client.node().is_some()
        && matches!(pair.question.frontend, Balancer | MovedBalancer | ExternalIp)
        && (pair.kube_proxy, pair.weir) == (&Outcome::Silence, &Outcome::Refused)
}

fn dropped_everywhere(pair: &Pair) -> bool {
    pair.setup.mode == Proxy::Iptables
        && pair.setup.leaves_out(pair.question.frontend, pair.question.family)
        && (pair.kube_proxy, pair.weir) == (&Outcome::Silence, &Outcome::Refused)
}

fn one_listener_lost(pair: &Pair) -> bool {
    pair.setup.has_uneven_node_ports()
        && matches!((pair.kube_proxy, pair.weir), (Outcome::Refused, Outcome::Page(..)))
}

fn checked_in_other_family(pair: &Pair) -> bool {
    !pair.has_family
        && matches!((pair.kube_proxy, pair.weir), (Outcome::Page(..), Outcome::Refused))
}

#[cfg(test)]
mod tests {
    use super::KNOWN;

    #[test]
    fn the_page_lists_exactly_what_is_excused() {
        let page = include_str!("../../../docs/differences.md");
        let section = page.split("\n## ").nth(1).unwrap();
        let rows = section.lines().filter_map(|line| line.strip_prefix("| ")?.split_once(" | "));
        let listed: Vec<_> = rows.skip(2).map(|(name, _)| name).collect();
        assert_eq!(listed, KNOWN.iter().map(|known| known.name).collect::<Vec<_>>());
    }
}
