//! What a device's driver can do with XDP.

use nix::sys::socket::SockProtocol;

use crate::netlink::{Request, Socket};

const CONTROLLER: u16 = 0x10;
const CTRL_CMD_GETFAMILY: u8 = 3;
const CTRL_ATTR_FAMILY_ID: u16 = 1;
const CTRL_ATTR_FAMILY_NAME: u16 = 2;
const NETDEV_CMD_DEV_GET: u8 = 1;
const NETDEV_A_DEV_IFINDEX: u16 = 1;
const NETDEV_A_DEV_XDP_FEATURES: u16 = 3;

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
        self.0 & 0b11 == 0b11
    }

    /// Whether it sends the frames that are redirected to it.
    pub fn sends(self) -> bool {
        self.0 & 0b100 != 0
    }
}

/// Asks the kernel's `netdev` family, which came with Linux 6.3.
pub struct XdpProbe(Option<(Socket, u16)>);

impl XdpProbe {
    pub fn open() -> Self {
        let family = Socket::open(SockProtocol::NetlinkGeneric).ok().and_then(|mut socket| {
            let request = Request::new(CONTROLLER, 0, &[CTRL_CMD_GETFAMILY, 1, 0, 0]);
            let request = request.text(CTRL_ATTR_FAMILY_NAME, "netdev");
            let family = ask(&mut socket, request, CTRL_ATTR_FAMILY_ID)?;
            Some((socket, family))
        });
        Self(family)
    }

    /// `None` if the kernel does not tell.
    pub fn features(&mut self, ifindex: u32) -> Option<XdpFeatures> {
        let (socket, family) = self.0.as_mut()?;
        let request = Request::new(*family, 0, &[NETDEV_CMD_DEV_GET, 1, 0, 0]);
        let request = request.value(NETDEV_A_DEV_IFINDEX, &ifindex);
        ask(socket, request, NETDEV_A_DEV_XDP_FEATURES).map(XdpFeatures)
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

fn ask<T: bytemuck::Pod>(socket: &mut Socket, request: Request, attribute: u16) -> Option<T> {
    let mut answer = None;
    let asked = socket.exchange(request, |message| {
        answer = message.split::<[u8; 4]>().and_then(|(_, attributes)| attributes.get(attribute));
    });
    asked.ok().and(answer)
}
