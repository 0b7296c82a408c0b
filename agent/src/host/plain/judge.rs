//! Grades what was read of the node. It reads nothing itself.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use weir_abi::StackUse;

use super::verdict::Verdict;
use crate::host::firewall::{
    Chain, Effect, FORWARD, INGRESS, Outline, POSTROUTING, PREROUTING, Rule,
};
use crate::host::ipsec::Policy;
use crate::host::snapshot::Snapshot;
use crate::netlink::netfilter::Family;

/// How many of the rules that judge each packet are kept.
const NAMED: usize = 5;

/// What the snapshot does not hold.
pub struct Rules {
    pub nftables: io::Result<Vec<Outline>>,
    pub legacy: io::Result<Vec<Outline>>,
    pub ipsec: io::Result<Vec<Policy>>,
}

pub fn rules(rules: &Rules) -> Verdict {
    let mut verdict = Verdict::default();
    match &rules.ipsec {
        Ok(policies) => {
            for Policy { source, destination, direction } in policies {
                let text = format!(
                    "there is an IPsec policy, src {source} dst {destination} dir {direction}"
                );
                verdict.add(StackUse::Routing, Some(Family::of(source.addr())), text);
            }
        }
        Err(error) => {
            verdict.add(StackUse::Routing, None, format!("IPsec policies cannot be read: {error}"));
        }
    }
    verdict.unrepeatable.extend(verdict.reasons.first().map(|reason| reason.text.clone()));
    let mut all = [&rules.nftables, &rules.legacy].into_iter().flatten().flatten();
    let closed = all.any(|table| table.chains.iter().any(|chain| closes(table, chain)));
    for (backend, tables) in [("nftables", &rules.nftables), ("legacy iptables", &rules.legacy)] {
        match tables {
            Ok(tables) => tables.iter().for_each(|one| table(one, closed, &mut verdict)),
            Err(error) => {
                let text = format!("{backend} cannot be read: {error}");
                verdict.unread.get_or_insert_with(|| text.clone());
                verdict.add(StackUse::Netfilter, None, text);
            }
        }
    }
    verdict
}

/// Adds what makes one route lookup too little.
pub fn routing(host: &Snapshot, verdict: &mut Verdict) {
    for rule in host.policy_rules() {
        let ip = if rule.family == Family::V4 { "ip" } else { "ip -6" };
        let text = format!("`{ip} rule` {} selects by {}", rule.priority, rule.selector);
        verdict.add(StackUse::Routing, Some(rule.family), text);
    }
    for (index, route) in host.opaque_routes() {
        let what = host.link(index).map_or_else(
            || "has a next hop that the kernel does not list (nexthop_compat_mode)".into(),
            |link| format!("encapsulates, on {}", link.name),
        );
        let (address, length) = (route.destination, route.prefix_length);
        let text = format!("the route to {address}/{length} in table {} {what}", route.table);
        verdict.unrepeatable.push(text.clone());
        verdict.add(StackUse::Routing, Some(Family::of(address)), text);
    }
    if let Some(vrf) = host.links().find(|link| link.kind == "vrf") {
        verdict.add(StackUse::Routing, None, format!("{} is a VRF", vrf.name));
    }
}

fn closes(table: &Outline, chain: &Chain) -> bool {
    !table.link_layer && chain.hook == Some(FORWARD) && chain.is_closed()
}

/// On a `closed` node the stack may drop what weir would deliver. The marks and DNAT rules of Docker
/// and of hostPorts, which are for the node's own addresses, are no reason to risk that.
fn table(table: &Outline, closed: bool, verdict: &mut Verdict) {
    let by_name = table.chains.iter().map(|chain| (chain.name.as_str(), chain)).collect();
    let mut bases: Vec<_> = table.chains.iter().filter(|it| sees_forwarded(table, it)).collect();
    bases.sort_by_key(|base| &base.name);
    let mut effects = BTreeSet::new();
    for base in bases {
        let reached = reachable(&by_name, base);
        let place = || format!("{} {}", table.title, base.name);
        verdict.dropping.extend(reached.iter().any(|chain| chain.denies()).then(place));
        verdict.closed.extend(closes(table, base).then(place));
        for chain in reached {
            for (position, rule) in (1..).zip(&chain.rules) {
                // A NAT chain sees only a flow's first packet.
                if !base.translates
                    && verdict.per_packet.len() < NAMED
                    && let Some(what) = judges_each_packet(rule)
                {
                    verdict
                        .per_packet
                        .push(format!("{} {what}", name(table, chain, position, rule)));
                }
                let Some(effect) = rule.effect.as_ref().filter(|it| effects.insert(*it)) else {
                    continue;
                };
                let name = name(table, chain, position, rule);
                if !(closed && matches!(effect, Effect::Dnat | Effect::Mark)) {
                    verdict.add(StackUse::Netfilter, table.family, format!("{name} {effect}"));
                }
                match effect {
                    Effect::Dnat => verdict.dnat.push(name),
                    Effect::Helper => verdict.helpers.push(name),
                    _ => {}
                }
            }
        }
    }
}

fn judges_each_packet(rule: &Rule) -> Option<String> {
    let effect = rule.effect.as_ref().filter(|effect| effect.needs_each_packet());
    let by = rule.varies_by.as_ref().filter(|_| rule.decides || rule.effect.is_some());
    effect.map(Effect::to_string).or_else(|| by.map(|by| format!("judges each packet by {by}")))
}

/// A routed packet passes a bridge's input and output hooks too.
fn sees_forwarded(table: &Outline, chain: &Chain) -> bool {
    let on_path = |hook| matches!(hook, INGRESS | PREROUTING | FORWARD | POSTROUTING);
    chain.hook.is_some_and(|hook| table.link_layer || on_path(hook))
}

/// `base` and all that it leads to. The outline lacks kube-proxy's chains, so jumps end there.
fn reachable<'a>(by_name: &BTreeMap<&str, &'a Chain>, base: &'a Chain) -> Vec<&'a Chain> {
    let (mut reached, mut seen) = (vec![base], BTreeSet::from([base.name.as_str()]));
    let mut next = 0;
    while let Some(&chain) = reached.get(next) {
        let unseen = chain.jumps().filter(|(_, target)| seen.insert(target));
        reached.extend(unseen.filter_map(|(_, target)| by_name.get(target)));
        next += 1;
    }
    reached
}

/// As `nft -a list ruleset` or `iptables-legacy -L --line-numbers` shows it.
fn name(table: &Outline, chain: &Chain, position: u64, rule: &Rule) -> String {
    let (kind, number) = if table.legacy { ("rule", position) } else { ("handle", rule.id) };
    format!("{} {} ({kind} {number})", table.title, chain.name)
}
