//! Tells the matches that go by a packet's flow from those that may differ between its packets.

use netlink_bindings::nftables::{CtKeys, ExprOps, IterableExprAttrs, MetaKeys, ObjectType};
use netlink_bindings::utils::find_attr;

use crate::netlink::text;

// From <linux/netfilter/nf_tables.h>.
const EXPRESSION_DATA: u16 = 2;
const MATCH_NAME: u16 = 1;
const DYNSET_EXPRESSIONS: [u16; 2] = [7, 10];
const LINK_HEADER: u32 = 0;
const NETWORK_HEADER: u32 = 1;
const TRANSPORT_HEADER: u32 = 2;

/// iptables' matches that go by the flow. Segments with SYN, FIN or RST always take the stack.
const STEADY_MATCHES: &str = "addrtype cgroup comment connlabel connlimit connmark conntrack devgroup \
    frag helper hl icmp icmp6 iprange ipvs mac mark multiport nfacct owner physdev pkttype policy \
    rpfilter rt sctp set socket state tcp tcpmss time ttl udp";

/// Names an iptables match unless it is steady.
pub(super) fn of_match(name: &str) -> Option<String> {
    (!STEADY_MATCHES.split(' ').any(|steady| steady == name)).then(|| format!("`-m {name}`"))
}

/// The same for an expression of nftables.
pub(super) fn of_expression(expression: &IterableExprAttrs<'_>) -> Option<String> {
    let name = expression.get_name().map(text).unwrap_or_default();
    let data = find_attr(expression.get_buf(), EXPRESSION_DATA).unwrap_or_default();
    let varies = match expression.get_data() {
        Ok(ExprOps::Payload(payload)) if payload.get_sreg().is_err() => {
            let field = [payload.get_base().ok()?, payload.get_offset().ok()?];
            return is_varying_field(field, payload.get_len().ok()?).then(|| "its contents".into());
        }
        Ok(ExprOps::Meta(meta)) => {
            let key = MetaKeys::from_value(meta.get_key().ok()?.into());
            matches!(key, Some(MetaKeys::Len | MetaKeys::Prandom))
        }
        Ok(ExprOps::Ct(ct)) => {
            let key = CtKeys::from_value(ct.get_key().ok()?.into());
            matches!(key, Some(CtKeys::Pkts | CtKeys::Bytes | CtKeys::Avgpkt))
        }
        Ok(ExprOps::Objref(object)) => {
            let kind = ObjectType::from_value(object.get_imm_type().ok()?.into());
            matches!(kind, Some(ObjectType::Limit | ObjectType::Quota))
        }
        _ => match name.as_str() {
            "match" => {
                return of_match(
                    &String::from_utf8_lossy(find_attr(data, MATCH_NAME)?).replace('\0', ""),
                );
            }
            "dynset" => DYNSET_EXPRESSIONS.iter().any(|kind| find_attr(data, *kind).is_some()),
            name => ["limit", "quota", "numgen", "inner"].contains(&name),
        },
    };
    varies.then(|| format!("`{name}`"))
}

/// All but the protocol, the hop limit, the addresses, the ports and TCP's flags.
fn is_varying_field([base, offset]: [u32; 2], length: u32) -> bool {
    let end = offset + length;
    match base {
        LINK_HEADER => end > 18,
        NETWORK_HEADER => offset < 6 && end > 1 || end > 40,
        TRANSPORT_HEADER => end > 4 && (offset, end) != (13, 14),
        _ => true,
    }
}
