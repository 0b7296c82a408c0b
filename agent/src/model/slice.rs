use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use super::{Invalid, ObjectName, Protocol, ServiceKey, ServicePort};

/// What weir keeps of an EndpointSlice that belongs to a Service.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Slice {
    pub key: ObjectName,
    pub service: ServiceKey,
    /// One of [`weir_abi::family`].
    pub family: u8,
    pub ports: Box<[SlicePort]>,
    pub endpoints: Box<[Endpoint]>,
    /// The annotation `endpoints.kubernetes.io/last-change-trigger-time`.
    pub triggered: Option<SystemTime>,
    pub invalid: Box<[Invalid]>,
}

impl Slice {
    /// Prepares for [`Self::targets`], which a Service with a thousand ports calls for each.
    pub(super) fn sort_ports(&mut self) {
        self.ports.sort_unstable();
    }

    /// The backend ports that the slice gives a port of its Service. A range keeps the client's, which
    /// is written as zero.
    pub(super) fn targets(&self, of: &ServicePort) -> impl Iterator<Item = u16> {
        let wanted = (&*of.name, of.protocol);
        let first = self.ports.partition_point(|port| (&*port.name, port.protocol) < wanted);
        let listed = self.ports[first..].iter();
        let listed = listed.take_while(move |port| (&*port.name, port.protocol) == wanted);
        listed.map(|port| port.port).chain(of.is_of_ranges().then_some(0))
    }
}

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct SlicePort {
    pub name: Arc<str>,
    pub protocol: Protocol,
    pub port: u16,
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Endpoint {
    pub address: IpAddr,
    pub conditions: Conditions,
    pub node: Option<Arc<str>>,
    pub hints: Option<Arc<Hints>>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Conditions {
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
}

impl Conditions {
    /// Also what absent conditions mean.
    pub const READY: Self = Self { ready: true, serving: true, terminating: false };

    /// It takes new connections when no endpoint is ready.
    pub const fn is_draining(self) -> bool {
        self.serving && self.terminating
    }
}

#[derive(Clone, Debug, Default, Eq, Hash, PartialEq)]
pub struct Hints {
    pub zones: Box<[Arc<str>]>,
    pub nodes: Box<[Arc<str>]>,
}
