//! Whether weir may skip the stack on this node and why not, for `status` and `preflight`.

use serde::Serialize;
use weir_abi::StackUse;

use super::finding::{Finding, Level};
use crate::host::plain::{Reason, Verdict};
use crate::netlink::netfilter::Family;
use crate::units::list;

/// How many rules a finding names.
const NAMED: usize = 5;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Stack {
    ipv4: &'static str,
    ipv6: &'static str,
    reasons: Vec<Cause>,
    may_drop_forwarded: bool,
    #[serde(skip)]
    in_force: [StackUse; 2],
}

#[derive(Debug, Serialize)]
struct Cause {
    grade: &'static str,
    /// `None` for both.
    family: Option<&'static str>,
    reason: String,
}

fn grade(stack_use: StackUse) -> &'static str {
    match stack_use {
        StackUse::Optional => "plain",
        StackUse::Netfilter => "netfilter",
        StackUse::Routing => "routing",
    }
}

fn describe(stack_use: StackUse) -> &'static str {
    match stack_use {
        StackUse::Optional => "may be skipped (plain)",
        StackUse::Netfilter => "taken (netfilter)",
        StackUse::Routing => "taken (routing)",
    }
}

fn family_name(family: Family) -> &'static str {
    match family {
        Family::V4 => "IPv4",
        Family::V6 => "IPv6",
    }
}

impl Stack {
    /// `in_force` is for IPv4 and for IPv6.
    pub fn new(in_force: [StackUse; 2], verdict: &Verdict) -> Self {
        let cause = |reason: &Reason| Cause {
            grade: grade(reason.needs),
            family: reason.family.map(family_name),
            reason: reason.text.clone(),
        };
        Self {
            ipv4: grade(in_force[0]),
            ipv6: grade(in_force[1]),
            reasons: verdict.reasons.iter().map(cause).collect(),
            may_drop_forwarded: verdict.unread.is_some() || !verdict.dropping.is_empty(),
            in_force,
        }
    }

    pub fn summary(&self) -> String {
        match self.in_force.map(describe) {
            [ipv4, ipv6] if ipv4 == ipv6 => ipv4.into(),
            [ipv4, ipv6] => format!("IPv4 {ipv4}, IPv6 {ipv6}"),
        }
    }

    pub fn findings(&self, verdict: &Verdict) -> Vec<Finding> {
        let routing = "One route lookup does not tell where packets go";
        let mut findings = Vec::from_iter(reasons(verdict, StackUse::Routing, routing));
        findings.extend(reasons(
            verdict,
            StackUse::Netfilter,
            "Netfilter must see forwarded packets",
        ));
        if findings.is_empty() {
            findings.push(Level::Ok.of("stack", "The node is plain, so weir may skip the stack."));
        } else if !verdict.closed.is_empty() {
            let message = format!(
                "Traffic from outside to other nodes takes the stack, where forwarding is denied by \
                 default in: {}.",
                list(&verdict.closed, NAMED)
            );
            let remedy = "Allow forwarding to and from the pod networks, if the CNI does not.";
            findings.push(Level::Warning.of("stack", message).remedy(remedy));
        }
        if self.in_force != verdict.grades() {
            let message = "The programs go by another grade than the node has at this moment.";
            let remedy = "A running agent catches up by itself, and its log gives its reasons.";
            findings.push(Level::Warning.of("stack", message).remedy(remedy));
        }
        findings
    }
}

fn reasons(verdict: &Verdict, needs: StackUse, consequence: &str) -> Option<Finding> {
    let reasons = verdict.reasons.iter().filter(|reason| reason.needs == needs);
    let texts: Vec<_> = reasons.map(|reason| reason.text.as_str()).take(NAMED).collect();
    (!texts.is_empty()).then(|| {
        let message = format!("{consequence}, so they take the stack: {}.", texts.join("; "));
        let remedy = "This costs only speed. If the node does not need these, remove them.";
        Level::Note.of("stack", message).remedy(remedy)
    })
}

/// The features that need the kernel's conntrack to have done a Service's translation.
pub fn conntrack_findings(verdict: &Verdict) -> impl Iterator<Item = Finding> {
    let host_ports = (!verdict.dnat.is_empty()).then(|| {
        let message = format!(
            "The node has hostPort or other DNAT rules: {}. They see a Service's packets with the \
             endpoint's address, and capture those for a port that they cover.",
            list(&verdict.dnat, NAMED)
        );
        Level::Warning.of("host_port", message).remedy(
            "Give no hostPort the port of a hostNetwork endpoint on this node. To serve a pod that \
             has a hostPort, let the Service name the pod's own address and port.",
        )
    });
    let helpers = (!verdict.helpers.is_empty()).then(|| {
        let message = format!(
            "The node assigns conntrack helpers: {}. Conntrack does not see weir's translation, so \
             the related flows of TFTP, FTP or SIP fail through a Service.",
            list(&verdict.helpers, NAMED)
        );
        Level::Warning.of("conntrack_helper", message).remedy(
            "Have the server use fixed ports that the Service lists (single-port TFTP, a passive \
             range for FTP, a media range for SIP), or reach it by hostNetwork with no Service.",
        )
    });
    host_ports.into_iter().chain(helpers)
}
