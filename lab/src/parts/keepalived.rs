//! keepalived on both nodes, which share an address of each family over VRRP.

use anyhow::ensure;

use super::write;
use crate::addresses::balancer_network;
use crate::{Addresses, Family, Lab, Node, eventually, tools};

pub const VIRTUAL: Addresses =
    Addresses::new([192, 0, 2, 100], [0x2001, 0xdb8, 0, 0, 0, 0, 0, 0x100]);

/// Its number is added to the node's priority.
const TRACKED: &str = "/run/priority";

/// Gives `n1` the addresses: on its uplink, or with `virtual_mac` on macvlans of that.
pub fn start(lab: &Lab, virtual_mac: bool) {
    for node in lab.nodes() {
        let instances = Family::ALL.map(|family| {
            let address = VIRTUAL.ip(family);
            // keepalived would make it the source of the node's own traffic.
            let address =
                family.pick(format!("{address}/32"), format!("{address}/128 preferred_lft 0"));
            format!(
                "vrrp_instance {} {{
                    interface {}
                    virtual_router_id 51
                    priority {}
                    {}
                    virtual_ipaddress {{
                        {address}
                    }}
                    track_file {{
                        priority
                    }}
                }}\n",
                family.name(),
                lab.uplink(node),
                200 - node.number,
                if virtual_mac {
                    format!("use_vmac vrrp{}", family.pick(4, 6))
                } else {
                    String::new()
                },
            )
        });
        let globals = format!(
            "global_defs {{\nvrrp_version 3\n}}\ntrack_file priority {{\nfile {TRACKED}\n}}\n"
        );
        write(node, TRACKED, "0\n");
        write(node, "/run/keepalived.conf", &(globals + &instances.concat()));
        let mut keepalived = node.command(tools::installed("keepalived"));
        keepalived.args(["--vrrp", "--dont-fork", "--log-console", "--no-syslog"]);
        keepalived.arg("--use-file=/run/keepalived.conf");
        lab.run_daemon(&format!("keepalived-{}", node.name), keepalived);
    }
    wait_for_master(&lab.n1, &lab.n2);
}

/// Moves the addresses to `n2`.
pub fn fail_over(lab: &Lab) {
    write(&lab.n1, TRACKED, "-100\n");
    wait_for_master(&lab.n2, &lab.n1);
}

pub(super) fn become_next_hop(lab: &Lab) {
    start(lab, true);
    let Addresses { v4, v6 } = balancer_network(1);
    lab.router.ip(&format!(
        "route replace {v4}/16 via {} metric 0\nroute replace {v6}/64 via {} metric 1",
        VIRTUAL.v4, VIRTUAL.v6
    ));
}

fn wait_for_master(master: &Node, backup: &Node) {
    let held = |node: &Node| {
        let addresses = node.sh("ip -brief address");
        VIRTUAL.both().iter().filter(|ip| addresses.contains(&format!("{ip}/"))).count()
    };
    eventually(|| {
        ensure!((held(master), held(backup)) == (2, 0), "{} is not the master", master.name);
        Ok(())
    });
}
