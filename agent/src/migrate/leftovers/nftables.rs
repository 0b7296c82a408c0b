//! kube-proxy's own nftables tables, and the iptables tables that live in nftables.

use std::io;

use anyhow::{Context, Result};
use netlink_bindings::nftables::Request;

use super::chains::{self, Edit};
use super::pass::{Pass, Stage};
use crate::host::firewall::nftables::NftTable;
use crate::host::firewall::{Chain, Rule, kube_proxy};
use crate::netlink::Raw;
use crate::netlink::netfilter::{self, Family};

/// Keeps a transaction within a socket's default buffer.
const TRANSACTION_REQUESTS: usize = 1000;

/// The table of kube-proxy's nftables mode.
pub(super) fn own_table(pass: &mut Pass, family: Family) -> Result<bool> {
    let table = NftTable { family: Some(family), name: kube_proxy::TABLE.into() };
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
            let mut delete = Request::new().op_deltable_do(&table.header());
            delete.encode().push_name_bytes(table.name.as_bytes());
            let what = format!("{place}: delete the table");
            pass.step(&what, || netfilter::transact([Raw::of(&delete)].into_iter()))?;
        }
        Stage::Disable | Stage::Remove => {}
    }
    Ok(!chains.is_empty())
}

pub(super) fn iptables_table(pass: &mut Pass, family: Family, name: &str) -> Result<bool> {
    let table = NftTable { family: Some(family), name: name.into() };
    let place = format!("{}tables-nft {name}", family.name());
    let chains = table.chains().with_context(|| format!("cannot read {place}"))?;
    chains::migrate(pass, &place, &chains, |edit| apply(&table, edit))
}

fn apply(table: &NftTable, edit: &Edit) -> io::Result<()> {
    let mut requests = (edit.delete_rules.iter())
        .map(|(chain, rule)| delete_rules(table, chain, Some(rule)))
        .chain(edit.flush.iter().map(|chain| delete_rules(table, chain, None)))
        .chain(edit.delete.iter().map(|chain| delete_chain(table, chain)))
        .peekable();
    while requests.peek().is_some() {
        netfilter::transact(requests.by_ref().take(TRANSACTION_REQUESTS))?;
    }
    Ok(())
}

/// Deletes one rule, or all of the chain's.
fn delete_rules(table: &NftTable, chain: &Chain, rule: Option<&Rule>) -> Raw {
    let mut request = Request::new().op_delrule_do(&table.header());
    request
        .encode()
        .push_table_bytes(table.name.as_bytes())
        .push_chain_bytes(chain.name.as_bytes());
    if let Some(rule) = rule {
        request.encode().push_handle(rule.id);
    }
    Raw::of(&request)
}

fn delete_chain(table: &NftTable, chain: &Chain) -> Raw {
    let mut request = Request::new().op_delchain_do(&table.header());
    request.encode().push_table_bytes(table.name.as_bytes()).push_name_bytes(chain.name.as_bytes());
    Raw::of(&request)
}
