//! Open vSwitch between a node and its uplink, as OVN-Kubernetes and Antrea set it up.

use anyhow::ensure;

use crate::{Lab, eventually, stdout_of, tools};

pub const BRIDGE: &str = "br-ex";

/// `datapath` is `system` for the kernel's, or `netdev` for the one in user space.
pub fn bridge_uplink(lab: &Lab, datapath: &str) {
    let command = |program, words: &str| {
        let mut command = lab.n1.command(tools::installed(program));
        command.args(words.split_whitespace());
        // The node's own `/run` keeps these apart from any Open vSwitch of the machine's.
        for folder in ["OVS_RUNDIR", "OVS_DBDIR", "OVS_LOGDIR", "OVS_SYSCONFDIR"] {
            command.env(folder, "/run");
        }
        command
    };
    let schema = tools::installed("vswitch.ovsschema");
    stdout_of(command("ovsdb-tool", "create /run/conf.db").arg(schema));
    lab.run_daemon("ovsdb-server", command("ovsdb-server", "--remote=punix:/run/db.sock"));
    eventually(|| {
        ensure!(command("ovs-vsctl", "--no-wait init").output()?.status.success(), "no database");
        Ok(())
    });
    lab.run_daemon("ovs-vswitchd", command("ovs-vswitchd", ""));
    if datapath == "netdev" {
        // It reads frames from a packet socket, and the stack gets them too.
        lab.n1.sh("ethtool -K eth0 gro off; ip link set eth0 arp off");
        lab.n1.sysctls(&[("ipv6/conf/eth0/disable_ipv6", "1")]);
    }
    let words = format!(
        "--timeout=300 add-br {BRIDGE} -- add-port {BRIDGE} eth0 \
         -- set bridge {BRIDGE} datapath_type={datapath} other-config:hwaddr=02:00:00:00:05:01"
    );
    stdout_of(&mut command("ovs-vsctl", &words));
    lab.move_uplink(BRIDGE);
}
