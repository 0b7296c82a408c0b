//! What kube-proxy's IPVS mode has beside its chains: virtual servers, a device and ipsets.

use std::collections::HashSet;
use std::io;
use std::net::IpAddr;

use anyhow::{Context, Result};
use netlink_bindings::rt_link;
use netlink_bindings::utils::{find_attr, parse_be_u16, parse_u16};
use nix::net::if_::if_nametoindex;

use super::pass::{Pass, Stage};
use crate::migrate::frontends::addresses_of;
use crate::netlink::netfilter::{self, Family};
use crate::netlink::{Raw, Socket, errno, flag};

const DEVICE: &str = "kube-ipvs0";

// From <linux/ip_vs.h>.
const FAMILY: &[u8] = b"IPVS";
/// `struct genlmsghdr`, which comes before an answer's attributes.
const HEADER: usize = 4;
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
                servers
                    .iter()
                    .try_for_each(|server| ipvs.0.execute(&server.request(DELETE_SERVICE, 0)))
            })?;
            pass.step("IPVS: destroy the ipsets that no rule uses", destroy_sets)?;
            pass.step(&format!("IPVS: delete {DEVICE}"), delete_device)?;
        }
    }
    Ok(true)
}

struct Ipvs(Socket);

/// A virtual server's attributes, as the kernel listed them.
struct Server(Vec<u8>);

impl Server {
    fn request(&self, command: u8, flags: u16) -> Raw {
        let key = [SERVICE_FAMILY, SERVICE_PROTOCOL, SERVICE_ADDRESS, SERVICE_PORT];
        Raw::generic(FAMILY, command, flags).nested(SERVICE, |it| it.copy(&self.0, &key))
    }
}

impl Ipvs {
    fn find() -> io::Result<Self> {
        let mut socket = Socket::open(libc::NETLINK_GENERIC)?;
        socket.resolve(FAMILY).map(|_| Self(socket))
    }

    /// kube-proxy's virtual servers, and not those of kube-vip or keepalived.
    fn servers(
        &mut self,
        held: &HashSet<IpAddr>,
        is_node_port: IsNodePort,
    ) -> io::Result<Vec<Server>> {
        let mut servers = Vec::new();
        self.0.ask(&Raw::generic(FAMILY, GET_SERVICE, flag::DUMP), |answer| {
            if let Some(server) = attribute(answer, SERVICE)
                && let Some((address, port, protocol)) = endpoint(server)
                && (held.contains(&address) || is_node_port(address, port, protocol))
            {
                servers.push(Server(server.to_vec()));
            }
        })?;
        Ok(servers)
    }

    fn quiesce(&mut self, server: &Server) -> io::Result<()> {
        let mut backends = Vec::new();
        self.0.ask(&server.request(GET_DESTINATION, flag::DUMP), |answer| {
            backends.extend(attribute(answer, DESTINATION).map(<[u8]>::to_vec));
        })?;
        backends.iter().try_for_each(|backend| {
            self.0.execute(&server.request(SET_DESTINATION, 0).nested(DESTINATION, |it| {
                it.copy(backend, &DESTINATION_SETTINGS).attribute(WEIGHT, &0_u32.to_ne_bytes())
            }))
        })
    }
}

fn attribute(answer: &[u8], kind: u16) -> Option<&[u8]> {
    find_attr(answer.get(HEADER..)?, kind)
}

fn endpoint(server: &[u8]) -> Option<(IpAddr, u16, u8)> {
    let address: [u8; 16] = find_attr(server, SERVICE_ADDRESS)?.try_into().ok()?;
    let ipv4 = parse_u16(find_attr(server, SERVICE_FAMILY)?)? == Family::V4 as u16;
    let address = if ipv4 { IpAddr::from(*address.first_chunk::<4>()?) } else { address.into() };
    let protocol = parse_u16(find_attr(server, SERVICE_PROTOCOL)?)?.try_into().ok()?;
    Some((address, parse_be_u16(find_attr(server, SERVICE_PORT)?)?, protocol))
}

fn destroy_sets() -> io::Result<()> {
    for mut name in SETS.iter().flat_map(|set| [format!("KUBE-{set}"), format!("KUBE-6-{set}")]) {
        name.truncate(LONGEST_SET_NAME);
        name.push('\0');
        let destroy = netfilter::request(IPSET, DESTROY_SET, Family::V4)
            .attribute(SET_PROTOCOL, &[OLDEST_SET_PROTOCOL])
            .attribute(SET_NAME, name.as_bytes());
        match netfilter::open()?.execute(&destroy) {
            Err(error) if matches!(errno(&error), Some(libc::ENOENT | SET_IN_USE)) => {}
            outcome => outcome?,
        }
    }
    Ok(())
}

fn delete_device() -> io::Result<()> {
    let mut delete = rt_link::Request::new().op_dellink_do(&rt_link::Ifinfomsg::new());
    delete.encode().push_ifname_bytes(DEVICE.as_bytes());
    Socket::open(libc::NETLINK_ROUTE)?.execute(&delete)
}
