//! tc filters on a clsact qdisc, for kernels before 6.6, which have no tcx.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;

use anyhow::{Context, Result, bail};
use netlink_bindings::tc::{OptionsMsg, Request, Tcmsg};

use super::hook::{Outcome, Side};
use crate::dataplane::pins;
use crate::dataplane::programs::Program;
use crate::netlink::{Socket, errno, text};

/// An empty directory among a device's pins: weir added the qdisc, and may remove it.
pub const QDISC_NOTE: &str = "own-qdisc";

/// The handle that tells weir's filters from others.
const HANDLE: u32 = u32::from_be_bytes(*b"weir");
const QDISC_HANDLE: u32 = 0xffff_0000;
const QDISC_PARENT: u32 = 0xffff_fff1;
const ALL_PROTOCOLS: u16 = 3;

const TCA_BPF_FLAG_ACT_DIRECT: u32 = 1;

impl Side {
    fn parent(self) -> u32 {
        match self {
            Self::Ingress => 0xffff_fff2,
            Self::Egress => 0xffff_fff3,
        }
    }
}

fn header(ifindex: u32, parent: u32, handle: u32) -> Tcmsg {
    Tcmsg { ifindex: ifindex.cast_signed(), handle, parent, ..Tcmsg::new() }
}

fn qdisc_header(ifindex: u32) -> Tcmsg {
    header(ifindex, QDISC_PARENT, QDISC_HANDLE)
}

fn filter_header(ifindex: u32, side: Side, priority: u32) -> Tcmsg {
    let info = priority << 16 | u32::from(ALL_PROTOCOLS.to_be());
    Tcmsg { info, ..header(ifindex, side.parent(), HANDLE) }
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
        Socket::open(libc::NETLINK_ROUTE).map(Self)
    }

    /// In the order in which they run; none if the device or the qdisc is gone.
    fn filters(&mut self, ifindex: u32, side: Side) -> io::Result<Vec<Filter>> {
        let dump = Request::new().op_gettfilter_dump(&header(ifindex, side.parent(), 0));
        let mut filters = Vec::new();
        self.0.ask(&dump, |(header, filter)| {
            let options = match filter.get_options() {
                Ok(OptionsMsg::Bpf(options)) => Some(options),
                _ => None,
            };
            let name = options.and_then(|options| options.get_name().ok()).map(text);
            // A handle of zero heads the filters of one priority.
            if header.handle != 0 {
                filters.push(Filter {
                    priority: header.info >> 16,
                    own_name: name.filter(|_| header.handle == HANDLE),
                    program_id: options.and_then(|options| options.get_id().ok()),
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
        self.0.ask(&Request::new().op_getqdisc_dump(&Tcmsg::new()), |(header, qdisc)| {
            if qdisc.get_kind() == Ok(c"ingress") {
                devices.push(header.ifindex.cast_unsigned());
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
            self.write(name, program, &filter_header(ifindex, side, own.priority))
                .context("cannot replace its tc filter")?;
        }
        let outer = filters.iter().take_while(|filter| filter.own_name.is_none());
        Ok(Outcome { changed, outer_programs: outer.filter_map(|f| f.program_id).collect() })
    }

    fn ensure_qdisc(&mut self, pin: &Path, ifindex: u32) -> Result<()> {
        let mut send = |request: Request<'_>| {
            let mut request = request.op_newqdisc_do(&qdisc_header(ifindex));
            request.encode().push_kind(c"clsact");
            self.0.execute(&request)
        };
        match send(Request::new().set_create().set_excl()) {
            Ok(()) => Ok(std::fs::create_dir_all(pin.with_file_name(QDISC_NOTE))?),
            // A change to nothing succeeds only if the qdisc that is there is a clsact.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                if send(Request::new()).is_err() {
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
            result = self.write(name, program, &filter_header(ifindex, side, priority));
            if !result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::InvalidInput) {
                break;
            }
        }
        result
    }

    /// Adds the filter, or replaces its program with no gap.
    fn write(&mut self, name: &str, program: &Program, header: &Tcmsg) -> io::Result<()> {
        let mut request = Request::new().set_create().op_newtfilter_do(header);
        (request.encode().nested_options_bpf())
            .push_fd(program.as_fd().as_raw_fd().cast_unsigned())
            .push_name_bytes(name.as_bytes())
            .push_flags(TCA_BPF_FLAG_ACT_DIRECT);
        self.0.execute(&request)
    }

    fn find(&mut self, ifindex: u32, name: &str) -> io::Result<Option<Tcmsg>> {
        for side in [Side::Ingress, Side::Egress] {
            let filters = self.filters(ifindex, side)?;
            if let Some(own) = filters.iter().find(|f| f.own_name.as_deref() == Some(name)) {
                return Ok(Some(filter_header(ifindex, side, own.priority)));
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
        let mut request = Request::new().op_deltfilter_do(&header);
        request.encode().push_kind(c"bpf");
        unless_gone(self.0.execute(&request)).map(|()| true)
    }

    /// Leaves the qdisc if another owner has put a filter on it.
    pub fn remove_idle_qdisc(&mut self, ifindex: u32) -> io::Result<()> {
        for side in [Side::Ingress, Side::Egress] {
            if !self.filters(ifindex, side)?.is_empty() {
                return Ok(());
            }
        }
        let mut request = Request::new().op_delqdisc_do(&qdisc_header(ifindex));
        request.encode().push_kind(c"clsact");
        unless_gone(self.0.execute(&request))
    }
}

/// The kernel has three answers for a device, qdisc or filter that is not there.
fn unless_gone(result: io::Result<()>) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, NotFound};
    result.or_else(|error| {
        let gone = matches!(error.kind(), InvalidInput | NotFound);
        if gone || errno(&error) == Some(libc::ENODEV) { Ok(()) } else { Err(error) }
    })
}
