//! kube-proxy's own nftables tables, and the iptables tables that live in nftables.

use std::io;

use anyhow::{Context, Result};

use super::chains::{self, Edit};
use super::pass::{Pass, Stage};
use crate::host::nftables::{CHAIN_NAME, Chain, RULE_CHAIN, RULE_HANDLE, SUBSYSTEM, Table};
use crate::netlink::netfilter::{self, Family};

const OWN_TABLE: &str = "kube-proxy";

// From <linux/netfilter/nf_tables.h>.
const DELETE_TABLE: u8 = 2;
const DELETE_CHAIN: u8 = 5;
const DELETE_RULE: u8 = 8;

/// Keeps a transaction within a socket's default buffer.
const TRANSACTION_REQUESTS: usize = 1000;

/// The table of kube-proxy's nftables mode.
pub(super) fn own_table(pass: &mut Pass, family: Family) -> Result<bool> {
    let table = Table { family: Some(family), name: OWN_TABLE.into() };
    let place = format!("nftables {}", table.title());
    let chains = table.chains().with_context(|| format!("cannot read {place}"))?;
    // The masquerade rule under postrouting is what keeps conntrack and its NAT running.
    let flush: Vec<_> = chains.iter().filter(|chain| chain.dispatches()).collect();
    match pass.stage {
        Stage::Disable if !flush.is_empty() => {
            let what = format!("{place}: empty {}", chains::names(&flush));
            pass.step(&what, || apply(&table, &Edit { flush, ..Edit::default() }))?;
        }
        Stage::Remove if !chains.is_empty() => {
            let delete = [table.request(DELETE_TABLE, 0)];
            let what = format!("{place}: delete the table");
            pass.step(&what, || netfilter::transact(SUBSYSTEM, delete.into_iter()))?;
        }
        Stage::Disable | Stage::Remove => {}
    }
    Ok(!chains.is_empty())
}

pub(super) fn iptables_table(pass: &mut Pass, family: Family, name: &str) -> Result<bool> {
    let table = Table { family: Some(family), name: name.into() };
    let place = format!("{}tables-nft {name}", family.name());
    let chains = table.chains().with_context(|| format!("cannot read {place}"))?;
    chains::migrate(pass, &place, &chains, |edit| apply(&table, edit))
}

fn apply(table: &Table, edit: &Edit) -> io::Result<()> {
    let flush = |chain: &Chain| table.request(DELETE_RULE, 0).text(RULE_CHAIN, &chain.name);
    let delete = |chain: &Chain| table.request(DELETE_CHAIN, 0).text(CHAIN_NAME, &chain.name);
    let mut requests = (edit.delete_rules.iter())
        .map(|(chain, rule)| flush(chain).value(RULE_HANDLE, &rule.id.to_be()))
        .chain(edit.flush.iter().copied().map(flush))
        .chain(edit.delete.iter().copied().map(delete))
        .peekable();
    while requests.peek().is_some() {
        netfilter::transact(SUBSYSTEM, requests.by_ref().take(TRANSACTION_REQUESTS))?;
    }
    Ok(())
}
