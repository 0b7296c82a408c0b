//! What is measured, each in a lab of its own.

use serde::Serialize;
use weir_lab::{Builder, Proxy};

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Contender {
    Weir,
    WeirXdp,
    WeirMaglev,
    Nftables,
    Iptables,
    /// The same work with no proxy on the node, or an empty program.
    Nothing,
    BareTc,
    BareXdp,
}

impl Contender {
    pub const KUBE_PROXY: [Self; 2] = [Self::Nftables, Self::Iptables];

    pub fn title(self) -> &'static str {
        match self {
            Self::Weir => "weir",
            Self::WeirXdp => "weir --xdp",
            Self::WeirMaglev => "weir --algorithm=maglev",
            Self::Nftables => "kube-proxy nftables",
            Self::Iptables => "kube-proxy iptables",
            Self::Nothing => "no proxy",
            Self::BareTc => "bare tc redirect",
            Self::BareXdp => "bare XDP redirect",
        }
    }

    pub fn proxy(self) -> Option<Proxy> {
        match self {
            Self::Weir | Self::WeirXdp | Self::WeirMaglev => Some(Proxy::Weir),
            Self::Nftables => Some(Proxy::Nftables),
            Self::Iptables => Some(Proxy::Iptables),
            Self::Nothing | Self::BareTc | Self::BareXdp => None,
        }
    }

    pub fn builder(self) -> Builder {
        let builder = Builder::default().proxy(self.proxy().unwrap_or_default());
        match self {
            Self::WeirXdp => builder.xdp(),
            Self::WeirMaglev => builder.flags(&["--algorithm=maglev"]),
            _ => builder,
        }
    }
}
