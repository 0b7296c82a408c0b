//! What the programs learn of a backend is kept for each Service, so that none can harm another.

use bytemuck::{Pod, Zeroable};

use crate::{Address, Backend, Flow, FlowKey, Frontend, digest, protocol, state};

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd, Pod, Zeroable)]
pub struct BackendId {
    pub service: u64,
    pub address: Address,
    /// Zero for a port range.
    pub port: u16,
    /// Zero, like the port, where the whole host is meant.
    pub protocol: u8,
    pub reserved: [u8; 5],
}

impl BackendId {
    #[inline]
    pub const fn of(frontend: &Frontend, backend: &Backend) -> Self {
        let port = if frontend.key.is_range() { 0 } else { backend.port };
        Self::new(frontend.service, backend.address, port, frontend.key.protocol)
    }

    /// From either entry of a Service's flow.
    #[inline]
    pub const fn of_flow(key: &FlowKey, flow: &Flow) -> Self {
        let (address, port) = flow.backend(key);
        Self::new(flow.service, *address, if flow.keeps_port() { 0 } else { port }, key.protocol)
    }

    #[inline]
    pub const fn new(service: u64, address: Address, port: u16, protocol: u8) -> Self {
        Self { service, address, port, protocol, reserved: [0; 5] }
    }

    #[inline]
    #[must_use]
    pub const fn host(&self) -> Self {
        Self::new(self.service, self.address, 0, 0)
    }

    #[inline]
    pub const fn is_host(&self) -> bool {
        self.protocol == 0
    }

    #[inline]
    pub const fn digest(&self) -> u64 {
        let port = (self.port as u64) << 8 | self.protocol as u64;
        digest::combine(digest::of_address(&self.address) ^ port, self.service)
    }
}

/// A value of `weir_loads`: a backend's open flows, or the turns that a set has had.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct Load {
    pub count: u32,
    /// The tick at which it last rose.
    pub used: u32,
}

impl Load {
    /// The key under which a frontend's Local or Cluster set has its turns counted.
    #[inline]
    pub const fn turns_of(frontend: &Frontend, local: bool) -> BackendId {
        let set = bytemuck::must_cast([frontend.service_port, local as u64]);
        BackendId::new(frontend.service, set, 0, 0)
    }

    /// A flow that was open before its backend was counted takes the count below zero as it ends.
    #[inline]
    pub const fn open_flows(&self) -> u32 {
        if self.count.cast_signed() < 0 { 0 } else { self.count }
    }

    /// As in IPVS, a connection counts until its first FIN.
    #[inline]
    pub const fn counts(state: u8) -> bool {
        state <= state::ESTABLISHED
    }
}

// In `Flow::finished`, above what TCP keeps there.
pub(crate) const MAY_MOVE: u8 = 1 << 6;
pub(crate) const KEEPS_PORT: u8 = 1 << 7;

#[doc(hidden)]
impl Flow {
    /// Its backend's address and port, from either entry.
    #[inline]
    pub const fn backend<'a>(&'a self, key: &'a FlowKey) -> (&'a Address, u16) {
        if self.reply == 0 {
            (&self.to.destination, self.to.destination_port)
        } else {
            (&key.source, key.source_port)
        }
    }

    #[inline]
    pub const fn client<'a>(&'a self, key: &'a FlowKey) -> &'a Address {
        if self.reply == 0 { &key.source } else { &self.to.destination }
    }

    /// Whether it may go to another backend if its own fails. A handshake's answer ends that.
    #[inline]
    pub const fn may_move(&self) -> bool {
        self.finished & MAY_MOVE != 0
    }

    /// Whether its frontend is a port range.
    #[inline]
    pub const fn keeps_port(&self) -> bool {
        self.finished & KEEPS_PORT != 0
    }

    /// For a flow that is being opened.
    #[inline]
    pub const fn set_marks(&mut self, may_move: bool, keeps_port: bool) {
        self.finished =
            if may_move { MAY_MOVE } else { 0 } | if keeps_port { KEEPS_PORT } else { 0 };
    }

    /// Whether this request entry is one of the open flows of its backend.
    pub const fn is_load(&self, key: &FlowKey) -> bool {
        self.reply == 0
            && self.kind == crate::flow_kind::SERVICE
            && (key.protocol == protocol::UDP || Load::counts(self.state))
    }
}
