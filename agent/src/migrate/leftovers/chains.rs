//! Decides which of an iptables table's chains are kube-proxy's, whichever backend holds them.

use std::collections::BTreeSet;
use std::io;

use anyhow::Result;

use super::pass::{Pass, Stage};
use crate::host::firewall::kube_proxy::{DISPATCH, MARK, OPENERS, POSTROUTING, is_kube_proxys};
use crate::host::firewall::{Chain, Rule};

pub(super) const TABLES: [&str; 3] = ["nat", "filter", "mangle"];

/// Changes to one table, in the order in which they must be made.
#[derive(Debug, Default)]
pub(super) struct Edit<'a> {
    pub delete_rules: Vec<(&'a Chain, &'a Rule)>,
    pub flush: Vec<&'a Chain>,
    /// They are among those flushed.
    pub delete: Vec<&'a Chain>,
}

/// Why `chain`, which is not kube-proxy's, still needs `target`, which is.
fn why_needed(chain: &Chain, target: &str) -> Option<String> {
    let name = &chain.name;
    if chain.hook.is_none() || target == MARK {
        Some(format!("{name} jumps to it"))
    } else if OPENERS.contains(&target) && chain.denies() {
        Some(format!("{name} may drop what it accepts"))
    } else {
        None
    }
}

/// kube-proxy's chains that others rely on, and why, for those that they name themselves.
fn still_needed(chains: &[Chain]) -> (BTreeSet<&str>, BTreeSet<String>) {
    let (mut waiting, mut reasons) = (Vec::new(), BTreeSet::new());
    for chain in chains.iter().filter(|chain| !is_kube_proxys(&chain.name)) {
        for (_, target) in chain.jumps().filter(|(_, target)| is_kube_proxys(target)) {
            if let Some(reason) = why_needed(chain, target) {
                waiting.push(target);
                reasons.insert(format!("keep {target}, since {reason}"));
            }
        }
    }
    let mut needed = BTreeSet::new();
    while let Some(name) = waiting.pop() {
        // A dispatch chain is emptied even if it stays, so what it jumps to is free to go.
        if needed.insert(name) && !DISPATCH.contains(&name) {
            let chain = chains.iter().find(|chain| chain.name == name);
            waiting.extend(chain.into_iter().flat_map(Chain::jumps).map(|(_, target)| target));
            waiting.extend((name == MARK).then_some(POSTROUTING));
        }
    }
    (needed, reasons)
}

fn removal<'a>(chains: &'a [Chain], needed: &BTreeSet<&str>) -> Edit<'a> {
    let goes = |name: &str| is_kube_proxys(name) && !needed.contains(name);
    let delete: Vec<_> = chains.iter().filter(|chain| goes(&chain.name)).collect();
    let built_in = chains.iter().filter(|chain| chain.hook.is_some());
    let delete_rules = built_in.flat_map(|chain| {
        chain.jumps().filter(|(_, target)| goes(target)).map(move |(rule, _)| (chain, rule))
    });
    Edit { delete_rules: delete_rules.collect(), flush: delete.clone(), delete }
}

pub(super) fn names(chains: &[&Chain]) -> String {
    chains.iter().map(|chain| chain.name.as_str()).collect::<Vec<_>>().join(", ")
}

/// Takes the pass's step on the table at `place`, and returns whether it has chains to remove.
pub(super) fn migrate(
    pass: &mut Pass,
    place: &str,
    chains: &[Chain],
    apply: impl FnOnce(&Edit) -> io::Result<()>,
) -> Result<bool> {
    let (needed, reasons) = still_needed(chains);
    let removal = removal(chains, &needed);
    match pass.stage {
        Stage::Disable => {
            let flush: Vec<_> = (chains.iter())
                .filter(|chain| DISPATCH.contains(&&*chain.name) && !chain.rules.is_empty())
                .collect();
            if !flush.is_empty() {
                let what = format!("{place}: empty {}", names(&flush));
                pass.step(&what, || apply(&Edit { flush, ..Edit::default() }))?;
            }
            for reason in reasons {
                (pass.report)(&format!("{place}: {reason}"));
            }
        }
        Stage::Remove if removal.delete.is_empty() => {}
        Stage::Remove => {
            let count = removal.delete.len();
            let plural = if count == 1 { "" } else { "s" };
            pass.step(&format!("{place}: delete {count} chain{plural}"), || apply(&removal))?;
        }
    }
    Ok(!removal.delete.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::firewall::outline::Target;

    const SERVICE: &str = "KUBE-SVC-TCOU7JCQXEZGVUNU";

    /// Each line is a chain and its rules' targets.
    fn deleted(table: &[&str]) -> String {
        let rule = |target: &str| Rule {
            target: if target == "DROP" { Target::Deny } else { Target::Chain(target.into()) },
            ..Rule::default()
        };
        let chains: Vec<_> = (table.iter().map(|line| line.split(' ')))
            .map(|mut words| {
                let name = words.next().unwrap().to_owned();
                let hook = (!name.contains('-')).then_some(0);
                Chain {
                    name,
                    hook,
                    translates: false,
                    drops_by_default: false,
                    rules: words.map(rule).collect(),
                }
            })
            .collect();
        names(&removal(&chains, &still_needed(&chains).0).delete)
    }

    #[test]
    fn only_kube_proxys_chains_go() {
        let others = ["KUBE-FIREWALL", "KUBE-KUBELET-CANARY", "KUBE-SVC-MINE", "KUBE-ROUTER-INPUT"];
        let table =
            [&["OUTPUT KUBE-SERVICES KUBE-FIREWALL", "KUBE-SERVICES", SERVICE], &others[..]];
        assert_eq!(deleted(&table.concat()), format!("KUBE-SERVICES, {SERVICE}"));
    }

    #[test]
    fn a_cni_that_borrows_the_masquerade_mark_keeps_it_working() {
        let table = ["POSTROUTING KUBE-POSTROUTING", POSTROUTING, MARK, SERVICE];
        assert_eq!(deleted(&table), format!("{POSTROUTING}, {MARK}, {SERVICE}"));
        assert_eq!(deleted(&[&table[..], &["CNI-DN-1 KUBE-MARK-MASQ"]].concat()), SERVICE);
    }

    #[test]
    fn a_closed_firewall_keeps_its_openings() {
        let table =
            ["FORWARD KUBE-FORWARD", "INPUT KUBE-NODEPORTS DROP", "KUBE-FORWARD", "KUBE-NODEPORTS"];
        assert_eq!(deleted(&table), "KUBE-FORWARD");
    }
}
