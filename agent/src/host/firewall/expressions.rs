//! Reads an nftables rule's expressions.

use netlink_bindings::nftables::{
    CtKeys, ExprOps, IterableDataAttrs, IterableExprAttrs, IterableRuleAttrs, MetaKeys, ObjectType,
    Registers, VerdictCode,
};
use netlink_bindings::utils::{find_attr, parse_be_u32};

use super::effect::Effect;
use super::outline::{Rule, Target};
use super::variance;
use crate::netlink::text;

// From <linux/netfilter/nf_tables.h>. The bindings lack `exthdr`, and misnumber `lookup`'s registers.
const EXPRESSION_DATA: u16 = 2;
const EXTHDR_DESTINATION_REGISTER: u16 = 1;
const LOOKUP_DESTINATION_REGISTER: u16 = 3;
const NAT_SOURCE: u32 = 0;
/// A queue's number lies above the verdict.
const VERDICT_MASK: u32 = 0xff;

/// Those that only match, compute, count, log or deny, or that masquerade as weir does.
const HARMLESS: [&str; 24] = [
    "bitwise",
    "byteorder",
    "cmp",
    "connlimit",
    "counter",
    "dynset",
    "fib",
    "flow_offload",
    "hash",
    "inner",
    "last",
    "limit",
    "log",
    "lookup",
    "masq",
    "match",
    "numgen",
    "osf",
    "quota",
    "range",
    "reject",
    "rt",
    "socket",
    "xfrm",
];

pub(super) fn rule(rule: IterableRuleAttrs<'_>) -> Option<Rule> {
    let expressions: Vec<_> = rule.get_expressions().unwrap_or_default().get_elem().collect();
    let only_counts = |it: &IterableExprAttrs<'_>| {
        it.get_name().is_ok_and(|name| [c"counter", c"log"].contains(&name))
    };
    Some(Rule {
        id: rule.get_handle().ok()?,
        target: expressions.last().and_then(target).unwrap_or_default(),
        unconditional: expressions.iter().rev().skip(1).all(only_counts),
        effect: expressions.iter().find_map(effect),
        decides: expressions.last().is_some_and(|last| {
            target(last).is_some() || matches!(last.get_data(), Ok(ExprOps::Immediate(_)))
        }),
        varies_by: expressions.iter().find_map(variance::of_expression),
    })
}

/// Where a verdict leads, unless it only accepts or returns.
pub(super) fn verdict(data: IterableDataAttrs<'_>) -> Option<Target> {
    let verdict = data.get_verdict().ok()?;
    let denial = (verdict.get_code() == Ok(VerdictCode::Drop as u32)).then_some(Target::Deny);
    denial.or_else(|| verdict.get_chain().ok().map(text).map(Target::Chain))
}

fn target(last: &IterableExprAttrs<'_>) -> Option<Target> {
    match last.get_data().ok()? {
        ExprOps::Immediate(immediate) => verdict(immediate.get_data().ok()?),
        ExprOps::Target(target) => (target.get_name() == Ok(c"REJECT")).then_some(Target::Deny),
        ExprOps::Lookup(lookup) => {
            let register = parse_be_u32(find_attr(lookup.get_buf(), LOOKUP_DESTINATION_REGISTER)?)?;
            let map = lookup.get_set().ok().filter(|_| register == Registers::RegVerdict as u32);
            map.map(text).map(Target::Map)
        }
        ExprOps::Reject(_) => Some(Target::Deny),
        _ => None,
    }
}

/// An expression that can either load or store has a source register when it stores.
fn effect(expression: &IterableExprAttrs<'_>) -> Option<Effect> {
    match expression.get_data() {
        Ok(ExprOps::Meta(meta)) => match (meta.get_sreg().ok()?, key(meta.get_key().ok())) {
            (_, Some(MetaKeys::Nftrace)) => None,
            (_, Some(MetaKeys::Mark | MetaKeys::Secmark)) => Some(Effect::Mark),
            _ => Some(Effect::Mangle),
        },
        Ok(ExprOps::Ct(ct)) => {
            let marks = ct.get_key() == Ok(CtKeys::Mark as u32);
            ct.get_sreg().is_ok().then_some(if marks { Effect::Mark } else { Effect::Conntrack })
        }
        Ok(ExprOps::Payload(payload)) => payload.get_sreg().is_ok().then_some(Effect::Mangle),
        Ok(ExprOps::Immediate(immediate)) => {
            let code = immediate.get_data().ok()?.get_verdict().ok()?.get_code().ok()?;
            (code & VERDICT_MASK == VerdictCode::Queue as u32).then_some(Effect::Queue)
        }
        Ok(ExprOps::Nat(nat)) if nat.get_type() == Ok(NAT_SOURCE) => Some(Effect::Snat),
        Ok(ExprOps::Nat(_)) => Some(Effect::Dnat),
        Ok(ExprOps::Objref(object)) => of_object(object.get_imm_type().ok()),
        Ok(ExprOps::Target(target)) => {
            let name = target.get_name().map(text).unwrap_or_default();
            Effect::of_target(&name, target.get_info().unwrap_or_default())
        }
        _ => by_name(expression),
    }
}

fn key(number: Option<u32>) -> Option<MetaKeys> {
    MetaKeys::from_value(number?.into())
}

/// An object that comes from a map has no type in the rule.
fn of_object(kind: Option<u32>) -> Option<Effect> {
    use ObjectType::{Connlimit, Counter, CtExpect, CtHelper, CtTimeout, Limit, Quota, Secmark};
    match kind.and_then(|kind| ObjectType::from_value(kind.into())) {
        Some(Connlimit | Counter | Limit | Quota) => None,
        Some(CtHelper | CtExpect) => Some(Effect::Helper),
        Some(CtTimeout) => Some(Effect::Conntrack),
        Some(Secmark) => Some(Effect::Mark),
        _ => Some(Effect::Unknown("a stateful object".into())),
    }
}

fn by_name(expression: &IterableExprAttrs<'_>) -> Option<Effect> {
    let name = expression.get_name().map(text).unwrap_or_default();
    match name.as_str() {
        name if HARMLESS.contains(&name) => None,
        "exthdr" => {
            let data = find_attr(expression.get_buf(), EXPRESSION_DATA).unwrap_or_default();
            find_attr(data, EXTHDR_DESTINATION_REGISTER).is_none().then_some(Effect::ClampMss)
        }
        "redir" => Some(Effect::Dnat),
        "tproxy" => Some(Effect::Tproxy),
        "queue" => Some(Effect::Queue),
        "dup" => Some(Effect::Duplicate),
        "fwd" => Some(Effect::Forward),
        "notrack" => Some(Effect::Notrack),
        _ => Some(Effect::Unknown(name)),
    }
}
