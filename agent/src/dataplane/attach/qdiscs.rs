//! The two qdiscs that hold weir's filters: clsact, and a queue behind the egress hook.

use std::io;

use anyhow::{Context, Result, bail};
use netlink_bindings::tc::{
    OptionsMsg, Request, TcFifoQopt, TcHtbGlob, TcHtbOpt, TcRatespec, Tcmsg,
};

use crate::netlink::{Socket, errno, text};

/// The handle of weir's queue. It is an htb, which takes filters and need not shape.
pub const QUEUE: u32 = u32::from_be_bytes(*b"we\0\0");
/// Under a tbf, the FIFO of the queue's only class.
const QUEUE_FIFO: u32 = QUEUE + (1 << 16);
/// The FIFO that a tbf is left with: one whose child is just deleted drops everything.
const RESTORED_FIFO: u32 = QUEUE + (2 << 16);
/// In packets, as for most devices. A pod link's queue is nearly always empty.
const QUEUE_LENGTH: u32 = 1000;

const ROOT: u32 = 0xffff_ffff;
const HOOKS_HANDLE: u32 = 0xffff_0000;
const HOOKS_PARENT: u32 = 0xffff_fff1;

pub fn header(ifindex: u32, parent: u32, handle: u32) -> Tcmsg {
    Tcmsg { ifindex: ifindex.cast_signed(), handle, parent, ..Tcmsg::new() }
}

struct Qdisc {
    ifindex: u32,
    parent: u32,
    handle: u32,
    kind: String,
    /// How many bytes it holds, if it is a tbf.
    tbf_limit: Option<u32>,
}

/// Those of every device, which is all that the kernel offers; not those that it made itself.
fn dump(socket: &mut Socket) -> io::Result<Vec<Qdisc>> {
    let mut qdiscs = Vec::new();
    socket.ask(&Request::new().op_getqdisc_dump(&Tcmsg::new()), |(header, qdisc)| {
        let tbf_limit = match qdisc.get_options() {
            Ok(OptionsMsg::Tbf(tbf)) => tbf.get_parms().ok().map(|parameters| parameters.limit),
            _ => None,
        };
        if header.handle != 0 {
            qdiscs.push(Qdisc {
                ifindex: header.ifindex.cast_unsigned(),
                parent: header.parent,
                handle: header.handle,
                kind: qdisc.get_kind().map(text).unwrap_or_default(),
                tbf_limit,
            });
        }
    })?;
    Ok(qdiscs)
}

fn of_device(socket: &mut Socket, ifindex: u32) -> io::Result<Vec<Qdisc>> {
    Ok(dump(socket)?.into_iter().filter(|qdisc| qdisc.ifindex == ifindex).collect())
}

/// The qdisc of a device's hooks. It has room for one.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum HookQdisc {
    Clsact,
    /// It has no egress hook.
    Ingress,
}

pub fn hook_qdisc(socket: &mut Socket, ifindex: u32) -> io::Result<Option<HookQdisc>> {
    let found = of_device(socket, ifindex)?.into_iter().find(|it| it.parent == HOOKS_PARENT);
    Ok(found.map(|it| if it.kind == "clsact" { HookQdisc::Clsact } else { HookQdisc::Ingress }))
}

/// Whether somebody has given the device a queue.
pub fn has_root(socket: &mut Socket, ifindex: u32) -> io::Result<bool> {
    Ok(of_device(socket, ifindex)?.iter().any(|qdisc| qdisc.parent == ROOT))
}

/// The devices that have an `ingress` qdisc in the place of a clsact.
pub fn with_ingress_qdisc(socket: &mut Socket) -> io::Result<Vec<u32>> {
    Ok(dump(socket)?.iter().filter(|it| it.kind == "ingress").map(|it| it.ifindex).collect())
}

pub fn add_clsact(socket: &mut Socket, ifindex: u32) -> io::Result<()> {
    let header = header(ifindex, HOOKS_PARENT, HOOKS_HANDLE);
    let mut request = Request::new().set_create().set_excl().op_newqdisc_do(&header);
    request.encode().push_kind(c"clsact");
    socket.execute(&request)
}

pub fn remove_clsact(socket: &mut Socket, ifindex: u32) -> io::Result<()> {
    let mut request = Request::new().op_delqdisc_do(&header(ifindex, HOOKS_PARENT, HOOKS_HANDLE));
    request.encode().push_kind(c"clsact");
    unless_gone(socket.execute(&request))
}

/// Gives a device weir's queue: as its root qdisc, or under the tbf that is.
pub fn ensure_queue(socket: &mut Socket, ifindex: u32) -> Result<()> {
    const REFUSED: &str = "cannot add an htb qdisc (CONFIG_NET_SCH_HTB)";
    let qdiscs = of_device(socket, ifindex).context("cannot list its qdiscs")?;
    let has = |handle| qdiscs.iter().any(|qdisc| qdisc.handle == handle);
    let Some(root) = qdiscs.iter().find(|qdisc| qdisc.parent == ROOT) else {
        return add_htb(socket, Request::new().set_excl(), ifindex, ROOT).context(REFUSED);
    };
    if root.handle == QUEUE {
        return Ok(());
    }
    let class = root.handle | 1;
    let child = qdiscs.iter().find(|qdisc| qdisc.parent == class).map(|qdisc| qdisc.handle);
    let (Some(limit), None | Some(QUEUE | RESTORED_FIFO)) = (root.tbf_limit, child) else {
        bail!("another owner's `{}` qdisc is its root, and has no room for weir's", root.kind);
    };
    if !has(QUEUE) {
        add_htb(socket, Request::new().set_replace(), ifindex, class).context(REFUSED)?;
    }
    if !has(QUEUE_FIFO) {
        // The queue has displaced the FIFO that enforced the tbf's limit, which is in bytes.
        add_unshaped_class(socket, ifindex).context("cannot add an htb class")?;
        put_fifo(socket, ifindex, QUEUE | 1, QUEUE_FIFO, limit).context("cannot add a FIFO")?;
    }
    Ok(())
}

/// Takes its filters with it.
pub fn remove_queue(socket: &mut Socket, ifindex: u32) -> io::Result<()> {
    let qdiscs = of_device(socket, ifindex)?;
    let Some(queue) = qdiscs.iter().find(|it| it.handle == QUEUE && it.kind == "htb") else {
        return Ok(());
    };
    let root = qdiscs.iter().find(|qdisc| qdisc.parent == ROOT);
    unless_gone(match root.and_then(|root| root.tbf_limit) {
        Some(limit) => put_fifo(socket, ifindex, queue.parent, RESTORED_FIFO, limit),
        None => socket.execute(&Request::new().op_delqdisc_do(&header(ifindex, ROOT, QUEUE))),
    })
}

/// The devices that have weir's queue.
pub fn with_queue(socket: &mut Socket) -> io::Result<Vec<u32>> {
    Ok(dump(socket)?.iter().filter(|it| it.handle == QUEUE).map(|it| it.ifindex).collect())
}

/// While its default class does not exist, it sends everything straight on.
fn add_htb(socket: &mut Socket, request: Request<'_>, ifindex: u32, parent: u32) -> io::Result<()> {
    let mut request = request.set_create().op_newqdisc_do(&header(ifindex, parent, QUEUE));
    let settings = TcHtbGlob { version: 3, rate2quantum: 10, defcls: 1, ..TcHtbGlob::new() };
    request.encode().nested_options_htb().push_init(settings).push_direct_qlen(QUEUE_LENGTH);
    socket.execute(&request)
}

fn add_unshaped_class(socket: &mut Socket, ifindex: u32) -> io::Result<()> {
    const ETHERNET: u8 = 1;
    const BYTES_A_SECOND: u64 = 1 << 40;
    /// In ticks of 64 ns.
    const BURST: u32 = 1 << 24;
    let rate = || TcRatespec { linklayer: ETHERNET, rate: u32::MAX, ..TcRatespec::new() };
    let (buffer, cbuffer, quantum) = (BURST, BURST, 1 << 16);
    let class =
        TcHtbOpt { rate: rate(), ceil: rate(), buffer, cbuffer, quantum, ..TcHtbOpt::new() };
    let header = header(ifindex, QUEUE, QUEUE | 1);
    let mut request = Request::new().set_create().op_newtclass_do(&header);
    (request.encode().nested_options_htb())
        .push_parms(class)
        .push_rate64(BYTES_A_SECOND)
        .push_ceil64(BYTES_A_SECOND);
    socket.execute(&request)
}

fn put_fifo(
    socket: &mut Socket,
    ifindex: u32,
    parent: u32,
    handle: u32,
    limit: u32,
) -> io::Result<()> {
    let header = header(ifindex, parent, handle);
    let mut request = Request::new().set_create().set_replace().op_newqdisc_do(&header);
    request.encode().nested_options_bfifo(&TcFifoQopt { limit });
    socket.execute(&request)
}

/// The kernel has three answers for a device, qdisc or filter that is not there.
pub fn unless_gone(result: io::Result<()>) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, NotFound};
    result.or_else(|error| {
        let gone = matches!(error.kind(), InvalidInput | NotFound);
        if gone || errno(&error) == Some(libc::ENODEV) { Ok(()) } else { Err(error) }
    })
}
