use std::io;

use weir_abi::StackUse::{Netfilter, Optional, Routing};

use super::judge::{self, Rules};
use super::verdict::Verdict;
use crate::host::classify::tests::host;
use crate::host::firewall::outline::Target;
use crate::host::firewall::{Chain, Effect, Outline, Rule};
use crate::host::ipsec::Policy;
use crate::host::snapshot::{PolicyRule, Route};
use crate::netlink::netfilter::Family;

const HOOKS: [&str; 6] = ["prerouting", "input", "forward", "output", "postrouting", "ingress"];

fn rule(word: &str) -> Rule {
    let does = |effect| Rule { effect: Some(effect), ..Rule::default() };
    match word {
        "mark" => does(Effect::Mark),
        "dnat" => does(Effect::Dnat),
        "helper" => does(Effect::Helper),
        "drop" => Rule { target: Target::Deny, ..Rule::default() },
        "drop-all" => Rule { target: Target::Deny, unconditional: true, ..Rule::default() },
        chain => Rule { target: Target::Chain(chain.into()), ..Rule::default() },
    }
}

/// A family, and then between commas each chain's name and rules. A chain named after a hook is
/// on that hook, with a policy of DROP if `!` follows.
fn table(text: &str) -> Outline {
    let (family, chains) = text.split_once(' ').unwrap();
    let chain = |text: &str| {
        let mut words = text.split(' ');
        let first = words.next().unwrap();
        let name = first.trim_end_matches('!');
        Chain {
            name: name.into(),
            hook: (0..).zip(HOOKS).find(|(_, hook)| *hook == name).map(|(number, _)| number),
            drops_by_default: name != first,
            translates: false,
            rules: (7..).zip(words).map(|(id, word)| Rule { id, ..rule(word) }).collect(),
        }
    };
    Outline {
        title: format!("{family} t"),
        family: Family::ALL.into_iter().find(|one| one.name() == family),
        link_layer: family == "bridge",
        legacy: false,
        chains: chains.split(", ").map(chain).collect(),
    }
}

fn nothing() -> Rules {
    Rules { nftables: Ok(Vec::new()), legacy: Ok(Vec::new()), ipsec: Ok(Vec::new()) }
}

fn judged(text: &str) -> Verdict {
    judge::rules(&Rules { nftables: Ok(vec![table(text)]), ..nothing() })
}

fn texts(verdict: &Verdict) -> Vec<&str> {
    verdict.reasons.iter().map(|reason| reason.text.as_str()).collect()
}

#[test]
fn only_effects_that_a_forwarded_packet_can_reach_count() {
    for (rules, expected) in [
        ("inet forward! drop", [Optional; 2]),
        ("inet input mark, output mark dnat", [Optional; 2]),
        ("inet forward, unused mark", [Optional; 2]),
        ("inet prerouting KUBE-SERVICES", [Optional; 2]),
        ("inet forward a, a b, b a", [Optional; 2]),
        ("inet forward a, a b, b a mark", [Netfilter; 2]),
        ("inet ingress mark", [Netfilter; 2]),
        ("ip prerouting dnat", [Netfilter, Optional]),
        ("ip6 postrouting mark", [Optional, Netfilter]),
        ("bridge input mark", [Netfilter; 2]),
    ] {
        assert_eq!(Verdict::grades(&judged(rules)), expected, "{rules}");
    }
}

#[test]
fn filters_are_told_apart_by_what_they_drop() {
    for (rules, dropping, closed) in [
        ("ip input! drop, forward", false, false),
        ("ip prerouting a, a drop", true, false),
        ("ip forward drop", true, false),
        ("ip forward!", true, true),
        ("ip forward drop-all", true, true),
        ("bridge forward!", true, false),
    ] {
        let verdict = judged(rules);
        let found = (!verdict.dropping.is_empty(), !verdict.closed.is_empty());
        assert_eq!(found, (dropping, closed), "{rules}");
    }
}

#[test]
fn the_first_rule_of_each_kind_is_named() {
    let rules = "ip prerouting a helper, a drop dnat dnat, postrouting a";
    let verdict = judged(rules);
    assert_eq!(verdict.dnat, ["ip t a (handle 8)"]);
    assert_eq!(verdict.helpers, ["ip t prerouting (handle 8)"]);
    assert_eq!(verdict.reasons.len(), 2);

    let legacy = Outline { legacy: true, ..table("ip forward drop mark") };
    let verdict = judge::rules(&Rules { legacy: Ok(vec![legacy]), ..nothing() });
    assert_eq!(texts(&verdict), ["ip t forward (rule 2) sets a mark"]);
}

#[test]
fn what_cannot_be_read_is_not_plain() {
    let refusal = || io::Error::from(io::ErrorKind::PermissionDenied);
    for (rules, expected) in [
        (nothing(), Optional),
        (Rules { nftables: Err(refusal()), ..nothing() }, Netfilter),
        (Rules { legacy: Err(refusal()), ..nothing() }, Netfilter),
        (Rules { ipsec: Err(refusal()), legacy: Err(refusal()), ..nothing() }, Routing),
    ] {
        assert_eq!(Verdict::grades(&judge::rules(&rules)), [expected; 2]);
    }
}

#[test]
fn routing_is_judged_for_each_family() {
    let network = "fd00::/64".parse().unwrap();
    let policy = Policy { source: network, destination: network, direction: "out" };
    let verdict = judge::rules(&Rules { ipsec: Ok(vec![policy]), ..nothing() });
    assert_eq!(Verdict::grades(&verdict), [Optional, Routing]);

    let routing = |host| {
        let mut verdict = Verdict::default();
        judge::routing(&host, &mut verdict);
        verdict
    };
    let plain = host("eth0 nic address=192.0.2.1/24 route=0.0.0.0/0");
    assert_eq!(routing(plain.clone()), Verdict::default());
    let verdict = routing(host("red vrf"));
    assert_eq!((Verdict::grades(&verdict), texts(&verdict)), ([Routing; 2], vec!["red is a VRF"]));

    let mut marked = plain.clone();
    marked.set_policy_rules(vec![PolicyRule { family: Family::V4, priority: 9, selector: "user" }]);
    assert_eq!(Verdict::grades(&routing(marked)), [Routing, Optional]);

    let (mut tunnelled, destination) = (plain, network.addr());
    let route = Route { prefix_length: 64, destination, table: 9, metric: 0, tos: 0, local: false };
    let index = tunnelled.default_device(true).unwrap();
    tunnelled.add_opaque_route(route, index);
    let expected = ["the route to fd00::/64 in table 9 encapsulates, on eth0"];
    assert_eq!(texts(&routing(tunnelled.clone())), expected);
    tunnelled.remove_link(index);
    assert_eq!(routing(tunnelled), Verdict::default());
}
