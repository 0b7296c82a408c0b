//! tc filters on a clsact qdisc, for kernels before 6.6, which have no tcx.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;

use anyhow::{Context, Result, bail};
use bytemuck::{Pod, Zeroable};
use nix::sys::socket::SockProtocol;

use super::hook::{Outcome, Side};
use crate::dataplane::object::Program;
use crate::dataplane::pins;
use crate::netlink::{Request, Socket, flag};

/// An empty directory among a device's pins: weir added the qdisc, and may remove it.
pub const QDISC_NOTE: &str = "own-qdisc";

/// The handle that tells weir's filters from others.
const HANDLE: u32 = u32::from_be_bytes(*b"weir");
const QDISC_HANDLE: u32 = 0xffff_0000;
const QDISC_PARENT: u32 = 0xffff_fff1;
const ALL_PROTOCOLS: u16 = 3;

const TCA_BPF_FD: u16 = 6;
const TCA_BPF_NAME: u16 = 7;
const TCA_BPF_FLAGS: u16 = 8;
const TCA_BPF_ID: u16 = 11;
const TCA_BPF_FLAG_ACT_DIRECT: u32 = 1;

impl Side {
    fn parent(self) -> u32 {
        match self {
            Self::Ingress => 0xffff_fff2,
            Self::Egress => 0xffff_fff3,
        }
    }
}

/// `struct tcmsg`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Header {
    family: u32,
    ifindex: u32,
    handle: u32,
    parent: u32,
    info: u32,
}

impl Header {
    fn qdisc(ifindex: u32) -> Self {
        Self { ifindex, handle: QDISC_HANDLE, parent: QDISC_PARENT, ..Self::zeroed() }
    }

    fn filter(ifindex: u32, side: Side, priority: u32) -> Self {
        let info = priority << 16 | u32::from(ALL_PROTOCOLS.to_be());
        Self { family: 0, ifindex, handle: HANDLE, parent: side.parent(), info }
    }
}

struct Filter {
    priority: u32,
    /// Set if it is weir's.
    own_name: Option<String>,
    program_id: Option<u32>,
}

pub struct Clsact(Socket);

impl Clsact {
    pub fn open() -> io::Result<Self> {
        Socket::open(SockProtocol::NetlinkRoute).map(Self)
    }

    /// In the order in which they run; none if the device or the qdisc is gone.
    fn filters(&mut self, ifindex: u32, side: Side) -> io::Result<Vec<Filter>> {
        let header = Header { ifindex, parent: side.parent(), ..Header::zeroed() };
        let mut filters = Vec::new();
        self.0.exchange(Request::new(libc::RTM_GETTFILTER, flag::DUMP, &header), |message| {
            let Some((header, attributes)) = message.split::<Header>() else { return };
            let is_bpf = attributes.text(libc::TCA_KIND).is_some_and(|kind| kind == "bpf");
            let options = attributes.nested(libc::TCA_OPTIONS).filter(|_| is_bpf);
            let name = options.and_then(|options| options.text(TCA_BPF_NAME));
            // A handle of zero heads the filters of one priority.
            if header.handle != 0 {
                filters.push(Filter {
                    priority: header.info >> 16,
                    own_name: name.filter(|_| header.handle == HANDLE),
                    program_id: options.and_then(|options| options.get(TCA_BPF_ID)),
                });
            }
        })?;
        Ok(filters)
    }

    /// How many filters on a side are not weir's.
    pub fn count_others(&mut self, ifindex: u32, side: Side) -> io::Result<usize> {
        Ok(self.filters(ifindex, side)?.iter().filter(|filter| filter.own_name.is_none()).count())
    }

    /// The devices that have an `ingress` qdisc in the place of a clsact.
    pub fn ingress_qdiscs(&mut self) -> io::Result<Vec<u32>> {
        let mut devices = Vec::new();
        let request = Request::new(libc::RTM_GETQDISC, flag::DUMP, &Header::zeroed());
        self.0.exchange(request, |message| {
            if let Some((header, attributes)) = message.split::<Header>()
                && attributes.text(libc::TCA_KIND).is_some_and(|kind| kind == "ingress")
            {
                devices.push(header.ifindex);
            }
        })?;
        Ok(devices)
    }

    pub fn ensure(
        &mut self,
        path: &Path,
        name: &str,
        program: &Program,
        ifindex: u32,
        side: Side,
    ) -> Result<Outcome> {
        let mut filters = self.filters(ifindex, side).context("cannot list its tc filters")?;
        if side == Side::Egress {
            filters.reverse();
        }
        let own = filters.iter().find(|filter| filter.own_name.is_some());
        let changed = own.is_none_or(|own| own.program_id != Some(program.id));
        if own.is_none() {
            self.ensure_qdisc(path, ifindex)?;
        }
        // The pin comes first: it is how a later agent or a cleanup knows where to look.
        if changed || !path.exists() {
            pins::pin(program.as_fd(), path).context("cannot pin its program")?;
        }
        let Some(own) = own else {
            self.add(name, program, ifindex, side, &filters).context("cannot add a tc filter")?;
            return Ok(Outcome { changed, outer_programs: Vec::new() });
        };
        if changed {
            self.write(name, program, Header::filter(ifindex, side, own.priority))
                .context("cannot replace its tc filter")?;
        }
        let outer = filters.iter().take_while(|filter| filter.own_name.is_none());
        Ok(Outcome { changed, outer_programs: outer.filter_map(|f| f.program_id).collect() })
    }

    fn ensure_qdisc(&mut self, pin: &Path, ifindex: u32) -> Result<()> {
        let mut request = |flags| {
            let request = Request::new(libc::RTM_NEWQDISC, flags, &Header::qdisc(ifindex));
            self.0.execute(request.text(libc::TCA_KIND, "clsact"))
        };
        match request(flag::CREATE | flag::EXCLUSIVE) {
            Ok(()) => Ok(std::fs::create_dir_all(pin.with_file_name(QDISC_NOTE))?),
            // A change to nothing succeeds only if the qdisc that is there is a clsact.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                if request(0).is_err() {
                    bail!(
                        "another owner's `ingress` qdisc is on it, which leaves no egress hook; \
                         have that owner use clsact, or run Linux 6.6 or later"
                    );
                }
                Ok(())
            }
            Err(error) => Err(error).context("cannot add a clsact qdisc (CONFIG_NET_SCH_INGRESS)"),
        }
    }

    /// Takes the outermost priority that the kernel allows: filters of one priority must be alike.
    fn add(
        &mut self,
        name: &str,
        program: &Program,
        ifindex: u32,
        side: Side,
        others: &[Filter],
    ) -> io::Result<()> {
        let mut result = Ok(());
        for step in (0..0xffff).take(others.len() + 1) {
            let priority = if side == Side::Ingress { 1 + step } else { 0xffff - step };
            result = self.write(name, program, Header::filter(ifindex, side, priority));
            if !result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::InvalidInput) {
                break;
            }
        }
        result
    }

    /// Adds the filter, or replaces its program with no gap.
    fn write(&mut self, name: &str, program: &Program, header: Header) -> io::Result<()> {
        let request = Request::new(libc::RTM_NEWTFILTER, flag::CREATE, &header)
            .text(libc::TCA_KIND, "bpf")
            .nested(libc::TCA_OPTIONS, |options| {
                options
                    .value(TCA_BPF_FD, &program.as_fd().as_raw_fd())
                    .text(TCA_BPF_NAME, name)
                    .value(TCA_BPF_FLAGS, &TCA_BPF_FLAG_ACT_DIRECT)
            });
        self.0.execute(request)
    }

    fn find(&mut self, ifindex: u32, name: &str) -> io::Result<Option<Header>> {
        for side in [Side::Ingress, Side::Egress] {
            let filters = self.filters(ifindex, side)?;
            if let Some(own) = filters.iter().find(|f| f.own_name.as_deref() == Some(name)) {
                return Ok(Some(Header::filter(ifindex, side, own.priority)));
            }
        }
        Ok(None)
    }

    pub fn has(&mut self, ifindex: u32, name: &str) -> io::Result<bool> {
        self.find(ifindex, name).map(|found| found.is_some())
    }

    /// Whether there was such a filter.
    pub fn remove(&mut self, ifindex: u32, name: &str) -> io::Result<bool> {
        let Some(header) = self.find(ifindex, name)? else { return Ok(false) };
        let request = Request::new(libc::RTM_DELTFILTER, 0, &header).text(libc::TCA_KIND, "bpf");
        unless_gone(self.0.execute(request)).map(|()| true)
    }

    /// Leaves the qdisc if another owner has put a filter on it.
    pub fn remove_idle_qdisc(&mut self, ifindex: u32) -> io::Result<()> {
        for side in [Side::Ingress, Side::Egress] {
            if !self.filters(ifindex, side)?.is_empty() {
                return Ok(());
            }
        }
        let request = Request::new(libc::RTM_DELQDISC, 0, &Header::qdisc(ifindex));
        unless_gone(self.0.execute(request.text(libc::TCA_KIND, "clsact")))
    }
}

/// The kernel has three answers for a device, qdisc or filter that is not there.
fn unless_gone(result: io::Result<()>) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, NotFound};
    result.or_else(|error| {
        let gone = matches!(error.kind(), InvalidInput | NotFound);
        if gone || error.raw_os_error() == Some(libc::ENODEV) { Ok(()) } else { Err(error) }
    })
}
