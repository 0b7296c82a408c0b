//! What a device's driver can do with XDP.

use netlink_bindings::netdev::{Request, XdpAct};

use crate::netlink::Socket;

/// The drivers of Linux 6.1 that send redirected frames whenever they run an XDP program.
const SENDING_DRIVERS: [&str; 12] = [
    "bnxt_en",
    "ena",
    "gve",
    "i40e",
    "ice",
    "igb",
    "igc",
    "ixgbe",
    "mlx5_core",
    "qede",
    "sfc",
    "virtio_net",
];

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct XdpFeatures(u64);

impl XdpFeatures {
    /// Whether it runs programs natively, and can redirect from them.
    pub fn redirects(self) -> bool {
        self.has(XdpAct::Basic) && self.has(XdpAct::Redirect)
    }

    /// Whether it sends the frames that are redirected to it.
    pub fn sends(self) -> bool {
        self.has(XdpAct::NdoXmit)
    }

    fn has(self, feature: XdpAct) -> bool {
        self.0 & feature as u64 != 0
    }
}

/// Asks the kernel's `netdev` family, which came with Linux 6.3.
pub struct XdpProbe(Option<Socket>);

impl XdpProbe {
    pub fn open() -> Self {
        let socket = Socket::open(libc::NETLINK_GENERIC).ok();
        Self(socket.and_then(|mut socket| socket.resolve(b"netdev").is_ok().then_some(socket)))
    }

    /// `None` if the kernel does not tell.
    pub fn features(&mut self, ifindex: u32) -> Option<XdpFeatures> {
        let (mut request, mut features) = (Request::new().op_dev_get_do(), None);
        request.encode().push_ifindex(ifindex);
        self.0.as_mut()?.ask(&request, |device| features = device.get_xdp_features().ok()).ok()?;
        features.map(XdpFeatures)
    }

    /// Whether XDP may redirect to a device that runs weir's program. In doubt it may not: a wrong
    /// no costs some speed, and a wrong yes every packet.
    pub fn is_target(&mut self, ifindex: u32, name: &str) -> bool {
        if let Some(features) = self.features(ifindex) {
            return features.sends();
        }
        let driver = std::fs::read_link(format!("/sys/class/net/{name}/device/driver"));
        driver.is_ok_and(|path| SENDING_DRIVERS.iter().any(|driver| path.ends_with(driver)))
    }
}
