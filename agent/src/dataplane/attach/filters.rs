//! Lists, writes and removes tc filters.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use netlink_bindings::tc::{ActOptionsMsg, OptionsMsg, Request, TcGact, TcU32Sel, Tcmsg};

use super::hook::Side;
use super::qdiscs::{self, header, unless_gone};
use crate::dataplane::programs::Program;
use crate::netlink::{Socket, text};

/// The handle of weir's filters on a clsact qdisc, in every release.
pub const HANDLE: u32 = u32::from_be_bytes(*b"weir");
/// That of a filter which stands in while the lasting one moves.
pub const SPARE_HANDLE: u32 = HANDLE + 1;
/// That on an `ingress` qdisc, where release 0.1 would take a filter for its egress hook too.
pub const INGRESS_QDISC_HANDLE: u32 = HANDLE + 2;
/// The keys of a u32 table run in the order of their numbers, which start at 0x800 unless given.
pub const FIRST_U32_KEY: u32 = 1;

const U32_KEY_MASK: u32 = 0xfff;
const ALL_PROTOCOLS: u16 = 3_u16.to_be();
const TCA_BPF_FLAG_ACT_DIRECT: u32 = 1;
const TC_U32_TERMINAL: u8 = 1;
const TC_ACT_UNSPEC: i32 = -1;

/// What a list of filters hangs from.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Parent {
    Hook(Side),
    /// weir's own qdisc, behind the egress hook.
    Queue,
}

impl Parent {
    fn number(self) -> u32 {
        match self {
            Self::Hook(Side::Ingress) => 0xffff_fff2,
            Self::Hook(Side::Egress) => 0xffff_fff3,
            Self::Queue => qdiscs::QUEUE,
        }
    }
}

/// The classifiers that can run a program. All filters of one priority have the same.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Classifier {
    Bpf,
    /// With the program as its action.
    U32,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Slot {
    pub priority: u32,
    pub classifier: Classifier,
    pub handle: u32,
}

impl Slot {
    fn header(self, ifindex: u32, parent: Parent) -> Tcmsg {
        let info = self.priority << 16 | u32::from(ALL_PROTOCOLS);
        Tcmsg { info, ..header(ifindex, parent.number(), self.handle) }
    }
}

#[derive(Clone, Debug)]
pub struct Filter {
    pub priority: u32,
    /// `None` if weir cannot share its priority: it has another classifier, or only one protocol.
    pub slot: Option<Slot>,
    /// Set if it is weir's.
    pub own_name: Option<String>,
    pub program_id: Option<u32>,
}

impl Filter {
    pub fn is_foreign(&self) -> bool {
        self.own_name.is_none()
    }

    pub fn is_named(&self, name: &str) -> bool {
        self.own_name.as_deref() == Some(name)
    }

    fn decode(header: &Tcmsg, options: Option<&OptionsMsg<'_>>) -> Option<Self> {
        let (handle, priority) = (header.handle, header.info >> 16);
        let (classifier, name, program_id) = match options {
            // These head the filters of one priority, and the keys of one table.
            _ if handle == 0 => return None,
            Some(OptionsMsg::U32(_)) if handle & U32_KEY_MASK == 0 => return None,
            Some(OptionsMsg::Bpf(bpf)) => {
                let is_own = [HANDLE, SPARE_HANDLE, INGRESS_QDISC_HANDLE].contains(&handle);
                let name = bpf.get_name().ok().filter(|_| is_own).map(text);
                (Some(Classifier::Bpf), name, bpf.get_id().ok())
            }
            Some(OptionsMsg::U32(key)) => {
                let action = key.get_act().ok().and_then(|mut actions| actions.next());
                let (name, id) = match action.map(|action| action.get_options()) {
                    Some(Ok(ActOptionsMsg::Bpf(bpf))) => (
                        bpf.get_name().ok().map(text).filter(|name| name.starts_with("weir_")),
                        bpf.get_id().ok().and_then(|id| id.try_into().ok()).map(u32::from_ne_bytes),
                    ),
                    _ => (None, None),
                };
                (Some(Classifier::U32), name, id)
            }
            _ => (None, None, None),
        };
        let classifier = classifier.filter(|_| header.info & 0xffff == u32::from(ALL_PROTOCOLS));
        let slot = classifier.map(|classifier| Slot { priority, classifier, handle });
        Some(Self { priority, slot, own_name: name, program_id })
    }
}

fn dump(socket: &mut Socket, ifindex: u32, parent: u32) -> io::Result<Vec<Filter>> {
    let request = Request::new().op_gettfilter_dump(&header(ifindex, parent, 0));
    let mut filters = Vec::new();
    socket.ask(&request, |(header, filter)| {
        // Only a filter of the first chain leads to the others.
        if filter.get_chain().unwrap_or(0) == 0 {
            filters.extend(Filter::decode(&header, filter.get_options().ok().as_ref()));
        }
    })?;
    // The kernel lists a priority's u32 tables newest first, but starts with the oldest.
    let is_action = |it: &Filter| {
        !it.is_foreign() && it.slot.is_some_and(|slot| slot.classifier == Classifier::U32)
    };
    filters.sort_by_key(|filter| (filter.priority, !is_action(filter)));
    Ok(filters)
}

/// Whether a device has filters on an `ingress` qdisc. Unlike clsact, that lists them under any class.
pub fn are_on_ingress_qdisc(socket: &mut Socket, ifindex: u32) -> io::Result<bool> {
    const NO_SIDE: u32 = 0xffff_fff4;
    Ok(!dump(socket, ifindex, NO_SIDE)?.is_empty())
}

/// In the order in which they run; none if the device or the qdisc is gone.
pub fn list(socket: &mut Socket, ifindex: u32, parent: Parent) -> io::Result<Vec<Filter>> {
    let mut filters = dump(socket, ifindex, parent.number())?;
    if parent == Parent::Hook(Side::Egress)
        && !filters.is_empty()
        && are_on_ingress_qdisc(socket, ifindex)?
    {
        filters.clear();
    }
    Ok(filters)
}

/// Adds a filter ahead of the others of its priority, or replaces its program with no gap.
pub fn write(
    socket: &mut Socket,
    ifindex: u32,
    (parent, slot): (Parent, Slot),
    name: &str,
    program: &Program,
) -> io::Result<()> {
    let fd = program.as_fd().as_raw_fd().cast_unsigned();
    let mut request = Request::new().set_create().op_newtfilter_do(&slot.header(ifindex, parent));
    match slot.classifier {
        Classifier::Bpf => {
            (request.encode().nested_options_bpf())
                .push_fd(fd)
                .push_name_bytes(name.as_bytes())
                .push_flags(TCA_BPF_FLAG_ACT_DIRECT);
        }
        Classifier::U32 => {
            let everything = TcU32Sel { flags: TC_U32_TERMINAL, nkeys: 1, ..TcU32Sel::new() };
            let go_on = TcGact { action: TC_ACT_UNSPEC, ..TcGact::new() };
            let actions = request.encode().nested_options_u32().push_sel(everything).array_act();
            // The kernel counts actions from one, and the bindings from zero.
            (actions.entry_nested().end_nested().entry_nested().nested_options_bpf())
                .push_parms(go_on.as_slice())
                .push_fd(fd)
                .push_name_bytes(name.as_bytes());
        }
    }
    socket.execute(&request)
}

pub fn delete(socket: &mut Socket, ifindex: u32, (parent, slot): (Parent, Slot)) -> io::Result<()> {
    let mut request = Request::new().op_deltfilter_do(&slot.header(ifindex, parent));
    request.encode().push_kind(match slot.classifier {
        Classifier::Bpf => c"bpf",
        Classifier::U32 => c"u32",
    });
    unless_gone(socket.execute(&request))
}

/// Where a device has weir's filters of this name.
pub fn find(socket: &mut Socket, ifindex: u32, name: &str) -> io::Result<Vec<(Parent, Slot)>> {
    let mut found = Vec::new();
    for parent in [Parent::Hook(Side::Ingress), Parent::Hook(Side::Egress), Parent::Queue] {
        let own = list(socket, ifindex, parent)?.into_iter().filter(|it| it.is_named(name));
        found.extend(own.filter_map(|filter| Some((parent, filter.slot?))));
    }
    Ok(found)
}

/// Whether there was such a filter.
pub fn remove(socket: &mut Socket, ifindex: u32, name: &str) -> io::Result<bool> {
    let found = find(socket, ifindex, name)?;
    found.iter().try_for_each(|place| delete(socket, ifindex, *place))?;
    Ok(!found.is_empty())
}
