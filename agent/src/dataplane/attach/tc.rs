//! Chooses where weir's two tc programs run among a device's other programs.
//!
//! weir is first on both hooks, since any program can end the chain. On a pod link whose egress has
//! another owner's program, it defers that side's work to a qdisc, which comes after them all.

use std::io;
use std::path::Path;

use anyhow::{Context, Result, bail};
use weir_abi::names::program::{DEFER, DEFERRED, EGRESS, INGRESS};

use super::clsact::{Clsact, Wanted};
use super::filters::{self, Filter, HANDLE, INGRESS_QDISC_HANDLE, Parent};
use super::hook::{Outcome, QDISC_NOTE, Side, has_tcx, open_hook, tcx_type};
use super::links;
use super::qdiscs::{self, HookQdisc};
use crate::dataplane::pins;
use crate::dataplane::programs::Programs;
use crate::dataplane::sys::{Kind, link};

/// What weir may do to a device's qdiscs.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum Site {
    /// Add a clsact. Its egress program must be able to redirect, which a qdisc's filter cannot.
    #[default]
    Uplink,
    /// Add a clsact, and a queue.
    PodLink,
    /// Nothing yet: its CNI may still add qdiscs, and would fail if their places were taken.
    NewPodLink,
}

#[derive(Debug)]
pub enum Placement {
    Attached {
        outcome: Outcome,
        /// Why other programs run after weir's on a pod link's egress.
        caveat: Option<String>,
    },
    /// It needs a qdisc that the site does not allow yet.
    Waiting,
}

impl From<Outcome> for Placement {
    fn from(outcome: Outcome) -> Self {
        Self::Attached { outcome, caveat: None }
    }
}

/// One hook of one device.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub ifindex: u32,
    pub side: Side,
    pub name: &'a str,
    pub pin: &'a Path,
    pub site: Site,
}

impl<'a> Request<'a> {
    fn filter(self, parent: Parent, program: &'a str, handle: u32) -> Wanted<'a> {
        Wanted { ifindex: self.ifindex, parent, name: self.name, program, handle, pin: self.pin }
    }

    fn can_defer(self) -> bool {
        self.site != Site::Uplink && self.name == EGRESS
    }
}

/// What a hook's program is attached to.
#[derive(Clone, Copy, Eq, PartialEq)]
enum Holder {
    Tcx,
    Qdisc(HookQdisc),
}

pub struct Tc<'a> {
    pub clsact: Clsact<'a>,
    programs: &'a Programs,
    kernel_has_tcx: bool,
    /// Whether new hooks are tcx links.
    pub uses_tcx: bool,
}

impl<'a> Tc<'a> {
    pub fn open(programs: &'a Programs, force_clsact: bool) -> io::Result<Self> {
        let (clsact, kernel_has_tcx) = (Clsact::open(programs)?, has_tcx());
        Ok(Self { clsact, programs, kernel_has_tcx, uses_tcx: kernel_has_tcx && !force_clsact })
    }

    pub fn ensure(&mut self, request: Request<'_>) -> Result<Placement> {
        // A filter stays a filter, since a link beside it would translate twice.
        let by_link = self.uses_tcx && !matches!(open_hook(request.pin), Some((Kind::Program, _)));
        let present = match request.side {
            Side::Ingress if by_link => Vec::new(),
            side => self.clsact.list(request.ifindex, Parent::Hook(side))?,
        };
        let holder = if by_link { Some(Holder::Tcx) } else { self.qdisc(request, &present)? };
        match (holder, request.side) {
            (None, _) => Ok(Placement::Waiting),
            (Some(holder), Side::Ingress) => {
                self.attach(request, holder, request.name, &present).map(Placement::from)
            }
            (Some(Holder::Qdisc(HookQdisc::Ingress)), Side::Egress) => self.without_hook(request),
            (Some(holder), Side::Egress) => self.egress(request, holder, &present),
        }
    }

    /// Whether another owner has a program or filter on the hook.
    pub fn is_shared(&mut self, request: Request<'_>) -> Result<bool> {
        let filters = self.clsact.list(request.ifindex, Parent::Hook(request.side))?;
        Ok(filters.iter().any(Filter::is_foreign) || !self.other_tcx_programs(request)?.is_empty())
    }

    /// Adds a clsact if the device has neither kind, and the site allows it.
    fn qdisc(&mut self, request: Request<'_>, present: &[Filter]) -> Result<Option<Holder>> {
        let (socket, ifindex) = (&mut self.clsact.socket, request.ifindex);
        // Filters tell the kind more cheaply than a list of all devices' qdiscs.
        let found = if filters::are_on_ingress_qdisc(socket, ifindex)? {
            Some(HookQdisc::Ingress)
        } else if present.is_empty() {
            qdiscs::hook_qdisc(socket, ifindex).context("cannot list its qdiscs")?
        } else {
            Some(HookQdisc::Clsact)
        };
        if found.is_some() || request.site == Site::NewPodLink {
            return Ok(found.map(Holder::Qdisc));
        }
        qdiscs::add_clsact(socket, ifindex)
            .context("cannot add a clsact qdisc (CONFIG_NET_SCH_INGRESS)")?;
        std::fs::create_dir_all(request.pin.with_file_name(QDISC_NOTE))?;
        Ok(Some(Holder::Qdisc(HookQdisc::Clsact)))
    }

    fn attach(
        &mut self,
        request: Request<'_>,
        holder: Holder,
        program: &str,
        present: &[Filter],
    ) -> Result<Outcome> {
        let Request { ifindex, side, pin, .. } = request;
        let handle = match holder {
            Holder::Tcx => {
                return links::ensure_tcx(pin, self.programs, program, ifindex, side)
                    .context("cannot attach at tcx");
            }
            Holder::Qdisc(HookQdisc::Clsact) => HANDLE,
            Holder::Qdisc(HookQdisc::Ingress) => INGRESS_QDISC_HANDLE,
        };
        self.clsact.ensure_first(request.filter(Parent::Hook(side), program, handle), present)
    }

    fn egress(
        &mut self,
        request: Request<'_>,
        holder: Holder,
        present: &[Filter],
    ) -> Result<Placement> {
        let mut others = self.other_tcx_programs(request)?;
        let is_shared = !others.is_empty() || present.iter().any(Filter::is_foreign);
        others.extend(present.iter().filter(|it| it.is_foreign()).filter_map(|it| it.program_id));
        let deferred_pin = request.pin.with_file_name(DEFERRED);
        let was_deferring = deferred_pin.exists();

        let (mut queue_changed, mut caveat) = (None, None);
        if is_shared && request.can_defer() {
            match self.ensure_deferred(request, false) {
                // With no hook at all, the others see Services' addresses in both directions.
                Ok(None) if !request.pin.exists() => return Ok(Placement::Waiting),
                Ok(changed) => queue_changed = changed,
                Err(error) => caveat = Some(format!("{error:#}")),
            }
        }
        let defers = queue_changed.is_some();
        let program = if defers { DEFER } else { request.name };
        let mut outcome = self.attach(request, holder, program, present)?;
        if was_deferring && !defers {
            // A queue that refused its filter stays: removing it would announce a change, and
            // so start the next attempt.
            if caveat.is_none() {
                qdiscs::remove_queue(&mut self.clsact.socket, request.ifindex)
                    .context("cannot remove weir's qdisc")?;
            }
            pins::remove(&deferred_pin)?;
        }
        // A change of place is no repair.
        outcome.changed =
            defers == was_deferring && (outcome.changed || queue_changed == Some(true));
        outcome.outer_programs = if defers { Vec::new() } else { others };
        Ok(Placement::Attached { outcome, caveat })
    }

    /// Under an `ingress` qdisc there is no egress hook, so the queue holds both programs.
    fn without_hook(&mut self, request: Request<'_>) -> Result<Placement> {
        const NO_HOOK: &str = "another owner's `ingress` qdisc is on it, which leaves no egress \
                               hook; have that owner use clsact, or run Linux 6.6 or later";
        if !request.can_defer() {
            bail!(NO_HOOK);
        }
        if request.site == Site::NewPodLink {
            return Ok(Placement::Waiting);
        }
        // Egress alone would masquerade requests whose replies weir never sees.
        let pin = request.pin.with_file_name(INGRESS);
        let ingress = Request { name: INGRESS, pin: &pin, ..request };
        let ingress = ingress.filter(Parent::Hook(Side::Ingress), INGRESS, INGRESS_QDISC_HANDLE);
        if !self.clsact.reserve_front(ingress)? {
            if request.pin.exists() {
                filters::remove(&mut self.clsact.socket, request.ifindex, INGRESS)?;
                qdiscs::remove_queue(&mut self.clsact.socket, request.ifindex)?;
                for name in [INGRESS, DEFERRED, EGRESS] {
                    pins::remove(&request.pin.with_file_name(name))?;
                }
            }
            bail!(
                "weir cannot run ahead of the filter on another owner's `ingress` qdisc; run Linux \
                 6.6 or later, or for the bandwidth plugin a kernel with CONFIG_NET_ACT_BPF"
            );
        }
        Ok(match self.ensure_deferred(request, true).context(NO_HOOK)? {
            Some(changed) => Outcome { changed, outer_programs: Vec::new() }.into(),
            None => Placement::Waiting,
        })
    }

    /// Whether the queue's filters changed; `None` if the site allows no queue yet.
    fn ensure_deferred(&mut self, request: Request<'_>, holds_both: bool) -> Result<Option<bool>> {
        let present = self.clsact.list(request.ifindex, Parent::Queue)?;
        if present.is_empty() {
            if request.site == Site::NewPodLink {
                return Ok(None);
            }
            self.programs.get(DEFERRED)?;
            qdiscs::ensure_queue(&mut self.clsact.socket, request.ifindex)?;
        }
        let pin = request.pin.with_file_name(DEFERRED);
        let deferred = Request { name: DEFERRED, pin: &pin, ..request };
        let mut changed =
            self.clsact.ensure_at(deferred.filter(Parent::Queue, DEFERRED, HANDLE), 2, &present)?;
        if holds_both {
            changed |=
                self.clsact.ensure_at(request.filter(Parent::Queue, DEFER, HANDLE), 1, &present)?;
        } else if let Some(slot) =
            present.iter().find(|it| it.is_named(EGRESS)).and_then(|it| it.slot)
        {
            filters::delete(&mut self.clsact.socket, request.ifindex, (Parent::Queue, slot))?;
        }
        Ok(Some(changed))
    }

    fn other_tcx_programs(&self, request: Request<'_>) -> Result<Vec<u32>> {
        if !self.kernel_has_tcx {
            return Ok(Vec::new());
        }
        let mut present = link::query(request.ifindex, tcx_type(request.side))
            .context("cannot list its tcx programs")?;
        let current = self.programs.get(request.name)?.id;
        present.retain(|id| *id != current);
        if !present.is_empty() {
            let own = [links::program_id(request.pin), Some(self.programs.get(DEFER)?.id)];
            present.retain(|id| !own.contains(&Some(*id)));
        }
        Ok(present)
    }
}
