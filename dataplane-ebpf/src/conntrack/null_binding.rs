//! When a flow that is no Service's needs entries all the same, so that its replies are not mistaken
//! for weir's. As in netfilter, such a null binding changes the source port only if it must.

use weir_abi::{FlowKey, flow_kind, protocol, side, tcp};

use super::table;
use crate::maps::{self, CONFIG, Only};

/// Whether the replies to a packet could be taken for new flows to a frontend, or its tuple be given
/// to a masqueraded flow while it is idle.
#[inline(always)]
pub fn leaves_from_shared_port(key: &FlowKey) -> bool {
    if key.protocol == protocol::UDP {
        maps::may_be_served(&key.source, key.source_port)
    } else {
        CONFIG.only().is_snat_port(key.source_port)
    }
}

/// Whether a live flow already expects this packet's replies. A finished one is removed.
#[inline(never)]
pub fn collides(packet: &FlowKey, now: u32) -> bool {
    let key = packet.reversed(side::opposite(packet.side));
    let Some(holder) = table::find(&key).filter(|holder| holder.reply != 0) else {
        return false;
    };
    let live = !tcp::is_over(holder, now)
        && table::find_peer(&key, holder).is_some_and(|peer| {
            !CONFIG.only().timeouts.has_expired(key.protocol, holder, peer, now)
        });
    // A foreign flow that lost its request entry is this very flow.
    let is_itself =
        holder.kind == flow_kind::FOREIGN && holder.to.destination_port == key.destination_port;
    if !live || is_itself {
        table::remove(&key, holder);
        return false;
    }
    true
}
