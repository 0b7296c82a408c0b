//! What kube-proxy leaves on a node, and how it is taken away.
//!
//! weir's image has no `iptables`, `nft` or `ipvsadm`, so this speaks to the kernel itself.

mod chains;
mod ipvs;
mod legacy;
mod nftables;
mod pass;

use anyhow::Result;

pub(super) use ipvs::IsNodePort;
pub(super) use pass::{Pass, Stage};

use crate::netlink::netfilter::Family;

impl Pass<'_> {
    /// Returns whether anything of kube-proxy's was found that [`Stage::Remove`] would take away.
    pub fn run(&mut self, is_node_port: IsNodePort) -> Result<bool> {
        let mut found = false;
        for family in Family::ALL {
            found |= nftables::own_table(self, family)?;
            for table in chains::TABLES {
                found |= nftables::iptables_table(self, family, table)?;
                found |= legacy::iptables_table(self, family, table)?;
            }
        }
        Ok(ipvs::virtual_servers(self, is_node_port)? | found)
    }
}
