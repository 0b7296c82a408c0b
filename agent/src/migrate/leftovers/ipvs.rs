//! What kube-proxy's IPVS mode has beside its chains: virtual servers, a device and ipsets.

use std::collections::HashSet;
use std::io;
use std::net::IpAddr;

use anyhow::{Context, Result};
use nix::net::if_::if_nametoindex;
use nix::sys::socket::SockProtocol;

use super::pass::{Pass, Stage};
use crate::migrate::frontends::addresses_of;
use crate::netlink::netfilter::{self, Family};
use crate::netlink::{Attributes, Request, Socket, flag};

const DEVICE: &str = "kube-ipvs0";

// From <linux/genetlink.h> and <linux/ip_vs.h>.
const CONTROLLER: u16 = 16;
const GET_FAMILY: u8 = 3;
const FAMILY_ID: u16 = 1;
const FAMILY_NAME: u16 = 2;
const DELETE_SERVICE: u8 = 3;
const GET_SERVICE: u8 = 4;
const SET_DESTINATION: u8 = 6;
const GET_DESTINATION: u8 = 8;
const SERVICE: u16 = 1;
const SERVICE_FAMILY: u16 = 1;
const SERVICE_PROTOCOL: u16 = 2;
const SERVICE_ADDRESS: u16 = 3;
const SERVICE_PORT: u16 = 4;
const DESTINATION: u16 = 2;
const WEIGHT: u16 = 4;
/// Its address, port, forwarding method, thresholds and family.
const DESTINATION_SETTINGS: [u16; 6] = [1, 2, 3, 5, 6, 11];

// From <linux/netfilter/ipset/ip_set.h>.
const IPSET: u8 = 6;
const DESTROY_SET: u8 = 3;
const SET_PROTOCOL: u16 = 1;
const SET_NAME: u16 = 2;
const OLDEST_SET_PROTOCOL: u8 = 6;
const SET_IN_USE: i32 = 4100;
const LONGEST_SET_NAME: usize = 31;
const SETS: [&str; 17] = [
    "LOOP-BACK",
    "CLUSTER-IP",
    "EXTERNAL-IP",
    "EXTERNAL-IP-LOCAL",
    "LOAD-BALANCER",
    "LOAD-BALANCER-LOCAL",
    "LOAD-BALANCER-FW",
    "LOAD-BALANCER-SOURCE-IP",
    "LOAD-BALANCER-SOURCE-CIDR",
    "NODE-PORT-TCP",
    "NODE-PORT-UDP",
    "NODE-PORT-SCTP-HASH",
    "NODE-PORT-LOCAL-TCP",
    "NODE-PORT-LOCAL-UDP",
    "NODE-PORT-LOCAL-SCTP-HASH",
    "HEALTH-CHECK-NODE-PORT",
    "IPVS-IPS",
];

/// Whether a virtual server on this address, port and protocol stands for a Service.
pub(in crate::migrate) type IsNodePort<'a> = &'a dyn Fn(IpAddr, u16, u8) -> bool;

pub(super) fn virtual_servers(pass: &mut Pass, is_node_port: IsNodePort) -> Result<bool> {
    // The device goes last, so that a run that was cut short can be repeated.
    if if_nametoindex(DEVICE).is_err() {
        return Ok(false);
    }
    let held = addresses_of(|device| device == DEVICE)?;
    let mut ipvs = Ipvs::find().context("cannot reach IPVS")?;
    let servers = ipvs.servers(&held, is_node_port).context("cannot list IPVS's servers")?;
    let count = servers.len();
    match pass.stage {
        Stage::Disable => {
            let what = format!("IPVS: give the backends of {count} virtual servers the weight 0");
            pass.step(&what, || servers.iter().try_for_each(|server| ipvs.quiesce(server)))?;
        }
        Stage::Remove => {
            pass.step(&format!("IPVS: delete {count} virtual servers"), || {
                servers.iter().try_for_each(|server| {
                    ipvs.socket.execute(server.named_in(ipvs.request(DELETE_SERVICE, 0)))
                })
            })?;
            pass.step("IPVS: destroy the ipsets that no rule uses", destroy_sets)?;
            pass.step(&format!("IPVS: delete {DEVICE}"), delete_device)?;
        }
    }
    Ok(true)
}

struct Ipvs {
    socket: Socket,
    /// The number of its generic netlink family.
    id: u16,
}

/// A virtual server's attributes, as the kernel listed them.
struct Server(Vec<u8>);

impl Server {
    fn named_in(&self, request: Request) -> Request {
        let key = [SERVICE_FAMILY, SERVICE_PROTOCOL, SERVICE_ADDRESS, SERVICE_PORT];
        request.nested(SERVICE, |it| it.copy(Attributes(&self.0), &key))
    }
}

impl Ipvs {
    fn find() -> io::Result<Self> {
        let mut ipvs = Self { socket: Socket::open(SockProtocol::NetlinkGeneric)?, id: CONTROLLER };
        let (request, mut id) = (ipvs.request(GET_FAMILY, 0).text(FAMILY_NAME, "IPVS"), None);
        ipvs.socket
            .exchange(request, |family| id = netfilter::attributes(family).get(FAMILY_ID))?;
        Ok(Self { id: id.ok_or(io::ErrorKind::NotFound)?, ..ipvs })
    }

    fn request(&self, command: u8, flags: u16) -> Request {
        Request::new(self.id, flags, &[command, 1, 0, 0])
    }

    /// kube-proxy's virtual servers, and not those of kube-vip or keepalived.
    fn servers(
        &mut self,
        held: &HashSet<IpAddr>,
        is_node_port: IsNodePort,
    ) -> io::Result<Vec<Server>> {
        let mut servers = Vec::new();
        self.socket.exchange(self.request(GET_SERVICE, flag::DUMP), |message| {
            if let Some(server) = netfilter::attributes(message).nested(SERVICE)
                && let Some((address, port, protocol)) = endpoint(server)
                && (held.contains(&address) || is_node_port(address, port, protocol))
            {
                servers.push(Server(server.0.to_vec()));
            }
        })?;
        Ok(servers)
    }

    fn quiesce(&mut self, server: &Server) -> io::Result<()> {
        let mut backends = Vec::new();
        let dump = server.named_in(self.request(GET_DESTINATION, flag::DUMP));
        self.socket.exchange(dump, |message| {
            backends.extend(netfilter::attributes(message).bytes(DESTINATION).map(<[u8]>::to_vec));
        })?;
        backends.iter().try_for_each(|backend| {
            let change =
                server.named_in(self.request(SET_DESTINATION, 0)).nested(DESTINATION, |it| {
                    it.copy(Attributes(backend), &DESTINATION_SETTINGS).value(WEIGHT, &0_u32)
                });
            self.socket.execute(change)
        })
    }
}

fn endpoint(server: Attributes) -> Option<(IpAddr, u16, u8)> {
    let address: [u8; 16] = server.get(SERVICE_ADDRESS)?;
    let ipv4 = server.get::<u16>(SERVICE_FAMILY)? == Family::V4 as u16;
    let address = if ipv4 { IpAddr::from(*address.first_chunk::<4>()?) } else { address.into() };
    let protocol = server.get::<u16>(SERVICE_PROTOCOL)?.try_into().ok()?;
    Some((address, u16::from_be_bytes(server.get(SERVICE_PORT)?), protocol))
}

fn destroy_sets() -> io::Result<()> {
    for mut name in SETS.iter().flat_map(|set| [format!("KUBE-{set}"), format!("KUBE-6-{set}")]) {
        name.truncate(LONGEST_SET_NAME);
        let destroy = netfilter::request(IPSET, DESTROY_SET, 0, Family::V4 as u8)
            .value(SET_PROTOCOL, &OLDEST_SET_PROTOCOL)
            .text(SET_NAME, &name);
        match netfilter::open()?.execute(destroy) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | SET_IN_USE)) => {}
            outcome => outcome?,
        }
    }
    Ok(())
}

fn delete_device() -> io::Result<()> {
    // The header is an empty `ifinfomsg`.
    let delete = Request::new(libc::RTM_DELLINK, 0, &[0_u8; 16]).text(libc::IFLA_IFNAME, DEVICE);
    Socket::open(SockProtocol::NetlinkRoute)?.execute(delete)
}
