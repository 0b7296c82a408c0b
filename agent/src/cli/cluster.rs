//! How `explain` and `verify` come by the agent's view of the cluster.

use anyhow::{Context, Result};
use clap::Arg;
use weir_abi::balancing::Balancing;

use crate::config::{Flags, Settings};
use crate::dataplane::Maps;
use crate::model::{Mode, Model};
use crate::{k8s, node_config};

const SHOWN: [&str; 8] = [
    "manifests",
    "pin-dir",
    "config",
    "master",
    "kubeconfig",
    "hostname-override",
    "cluster-cidr",
    "proxy-mode",
];

/// All of the agent's flags, so that its command line can be pasted. Help shows the few that matter.
#[derive(clap::Args)]
#[command(mut_args = shorten_help)]
pub struct ClusterFlags {
    #[command(flatten)]
    flags: Flags,
}

fn shorten_help(arg: Arg) -> Arg {
    match arg.get_long() {
        Some(name) if SHOWN.contains(&name) => {
            arg.help_heading("As given to the agent [default: the flags of this node's agent]")
        }
        _ if arg.get_help_heading().is_some() => arg.hide(true),
        _ => arg,
    }
}

impl ClusterFlags {
    pub fn balancing(&self) -> Result<Balancing> {
        Ok(self.flags.load()?.additions.balancing())
    }

    pub fn settings(&self) -> Result<Settings> {
        Ok(self.flags.load()?.settings)
    }
}

/// The cluster as it is now. Where `maps` tell how the agent runs, they count above the flags.
pub fn read(settings: &Settings, mut defaults: Balancing, maps: Option<&Maps>) -> Result<Model> {
    let mut policy = node_config::policy(settings);
    if let Some(maps) = maps {
        let config = maps.config.only()?;
        policy.mode =
            if config.guard_service_ranges == 1 { Mode::Nftables } else { Mode::Iptables };
        defaults = config.default_balancing();
    }
    let mut model = if let Some(path) = &settings.manifests {
        k8s::snapshot_of_manifests(path, policy)?
    } else {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async {
            k8s::snapshot(&k8s::Client::new(&settings.api, None)?, policy).await
        })?
    };
    model.set_defaults(defaults);
    if let Some(maps) = maps {
        let addresses = maps.addresses.entries().collect::<Result<Vec<_>, _>>();
        let addresses = addresses.context("cannot read the node's addresses")?.into_iter();
        let answering = addresses.filter(|(_, address)| address.node_ports == 1);
        model.set_node_port_addresses(answering.map(|(ip, _)| ip.into()));
    }
    Ok(model)
}
