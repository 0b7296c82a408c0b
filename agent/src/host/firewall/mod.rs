//! An outline of the node's netfilter rules, in nftables, iptables-nft and legacy iptables.

mod effect;
mod expressions;
pub mod kube_proxy;
pub mod legacy;
pub mod nftables;
pub mod outline;
mod variance;

pub use effect::Effect;
pub use outline::{Chain, FORWARD, INGRESS, Outline, POSTROUTING, PREROUTING, Rule};
