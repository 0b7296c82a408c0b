//! The settings that the model depends on.

use std::path::Path;

use crate::config::{self, Settings};
use crate::model::{Mode, Policy};

pub fn policy(settings: &Settings) -> Policy {
    Policy {
        node_name: settings.node_name.clone(),
        mode: match settings.mode {
            config::Mode::Iptables | config::Mode::Ipvs => Mode::Iptables,
            config::Mode::Nftables => Mode::Nftables,
        },
        bind_address: settings.node_address,
        node_hints: settings.node_hints,
        families: [true, Path::new("/proc/net/if_inet6").exists()],
    }
}
