//! The host's firewall, and what kube-proxy has in it.

use std::collections::BTreeSet;
use std::io;

use weir_abi::StackUse;

use crate::config::{Forward, Settings};
use crate::host::Snapshot;
use crate::host::firewall::nftables::NftTable;
use crate::host::firewall::{Chain, kube_proxy};
use crate::host::plain::{self, Verdict};
use crate::inspect::stack::{self, Stack};
use crate::inspect::{Finding, Level};

const IPVS_DEVICE: &str = "kube-ipvs0";

type Ruleset = Vec<(NftTable, Vec<Chain>)>;

fn read_ruleset() -> io::Result<Ruleset> {
    NftTable::all()?.into_iter().map(|table| table.chains().map(|chains| (table, chains))).collect()
}

pub(super) fn check(host: &Snapshot, settings: &Settings) -> Vec<Finding> {
    let verdict = plain::read(host);
    let mut findings = rules(&verdict, settings.forward);
    findings.extend(Stack::new(verdict.grades(), &verdict).findings(&verdict));
    findings.extend(stack::conntrack_findings(&verdict));
    findings.push(match read_ruleset() {
        Ok(ruleset) => kube_proxy(&ruleset, host),
        Err(error) => Level::Unknown.of("kube_proxy", format!("Cannot read nftables: {error}.")),
    });
    findings
}

fn rules(verdict: &Verdict, forward: Forward) -> Vec<Finding> {
    let is_skipped = verdict.grades().contains(&StackUse::Optional);
    let mut findings = vec![if let Some(unread) = &verdict.unread {
        Level::Unknown.of("firewall", format!("Some rules are unknown, since {unread}."))
    } else if verdict.dropping.is_empty() {
        Level::Ok.of("firewall", "No rule drops forwarded packets.")
    } else if forward == Forward::Stack {
        Level::Ok.of("firewall", "With --forward=stack the firewall sees every forwarded packet.")
    } else if is_skipped {
        let message = format!(
            "Traffic from outside to a backend on another node will bypass rules that drop, in: {}.",
            verdict.dropping.join(", ")
        );
        Level::Warning.of("firewall", message).remedy("If they must see it, give --forward=stack.")
    } else {
        Level::Ok.of("firewall", "The node is not plain, so the firewall sees forwarded packets.")
    }];
    if !verdict.closed.is_empty() {
        let message = format!(
            "Forwarding is denied by default in: {}. weir sets no mark for KUBE-FORWARD to accept.",
            verdict.closed.join(", ")
        );
        let remedy = "Allow forwarding to and from the pod networks, if the CNI does not.";
        findings.push(Level::Warning.of("firewall", message).remedy(remedy));
    }
    findings
}

fn kube_proxy(ruleset: &Ruleset, host: &Snapshot) -> Finding {
    let mut found = BTreeSet::new();
    for (table, chains) in ruleset {
        if table.name == kube_proxy::TABLE && chains.iter().any(Chain::dispatches) {
            found.insert("nftables rules");
        }
        if chains
            .iter()
            .any(|chain| chain.name == kube_proxy::DISPATCH[0] && !chain.rules.is_empty())
        {
            found.insert("iptables rules");
        }
    }
    if host.links().any(|link| link.name == IPVS_DEVICE) {
        found.insert("IPVS device");
    }
    if found.is_empty() {
        return Level::Ok
            .of("kube_proxy", "kube-proxy has no live rule in nftables or iptables-nft.");
    }
    let found = Vec::from_iter(found).join(" and ");
    Level::Warning
        .of("kube_proxy", format!("Found kube-proxy's {found}. weir can run beside them."))
        .remedy(
            "Once kube-proxy has stopped, run `weir migrate`, or they answer for deleted Services.",
        )
}
