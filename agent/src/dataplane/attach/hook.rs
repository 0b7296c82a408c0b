//! The places on a device where a program can run.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use aya_obj::generated::bpf_attach_type;
use weir_abi::names::program;

use crate::dataplane::sys::{self, Kind, link};

/// An empty directory among a device's pins: weir added the clsact qdisc, and may remove it.
pub const QDISC_NOTE: &str = "own-qdisc";
/// Another: the device is a new pod link, whose hooks wait for its CNI to finish.
pub const WAITING_NOTE: &str = "waiting";

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Side {
    Ingress,
    Egress,
}

/// A place on a device for one of weir's programs.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Hook {
    Ingress { ethernet: bool },
    Egress { ethernet: bool },
    Xdp,
}

impl Hook {
    pub(super) const ALL: [Self; 5] = [
        Self::Xdp,
        Self::Ingress { ethernet: true },
        Self::Ingress { ethernet: false },
        Self::Egress { ethernet: true },
        Self::Egress { ethernet: false },
    ];

    pub fn program(self) -> &'static str {
        match self {
            Self::Ingress { ethernet: true } => program::INGRESS,
            Self::Ingress { ethernet: false } => program::INGRESS_L3,
            Self::Egress { ethernet: true } => program::EGRESS,
            Self::Egress { ethernet: false } => program::EGRESS_L3,
            Self::Xdp => program::XDP,
        }
    }

    pub(super) fn of_program(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|hook| hook.program() == name)
    }

    pub(super) fn side(self) -> Option<Side> {
        match self {
            Self::Ingress { .. } => Some(Side::Ingress),
            Self::Egress { .. } => Some(Side::Egress),
            Self::Xdp => None,
        }
    }
}

/// What it took to have a program on its hook.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct Outcome {
    /// False if it was there already.
    pub changed: bool,
    /// The IDs of other owners' programs that see a packet before weir on ingress, or after it on
    /// egress.
    pub outer_programs: Vec<u32>,
}

pub fn open_hook(path: &Path) -> Option<(Kind, OwnedFd)> {
    let fd = sys::open_pin(path, false).ok()?;
    Some((sys::kind(fd.as_fd()).ok()?, fd))
}

pub fn has_tcx() -> bool {
    const LOOPBACK: u32 = 1;
    link::query(LOOPBACK, tcx_type(Side::Ingress)).is_ok()
}

pub fn tcx_type(side: Side) -> u32 {
    match side {
        Side::Ingress => bpf_attach_type::BPF_TCX_INGRESS as u32,
        Side::Egress => bpf_attach_type::BPF_TCX_EGRESS as u32,
    }
}
