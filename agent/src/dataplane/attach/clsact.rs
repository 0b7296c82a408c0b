//! Keeps a filter of weir's first on its hook, for kernels before 6.6, which have no tcx.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use weir_abi::names::program::IDLE;

use super::filters::{self, Classifier, FIRST_U32_KEY, Filter, Parent, SPARE_HANDLE, Slot};
use super::hook::Outcome;
use crate::dataplane::pins;
use crate::dataplane::programs::{Form, Program, Programs};
use crate::netlink::Socket;

/// Ahead of most, and seldom asked for: a priority that weir holds takes no other kind of filter.
const PRIORITY: u32 = 7;

/// A filter that should be there.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub ifindex: u32,
    pub parent: Parent,
    /// The filter's, and its pin's.
    pub name: &'a str,
    pub program: &'a str,
    pub handle: u32,
    pub pin: &'a Path,
}

pub struct Clsact<'a> {
    pub socket: Socket,
    programs: &'a Programs,
    /// Once the kernel has refused a program as an action. Asking again would run `modprobe`.
    lacks_actions: bool,
}

impl<'a> Clsact<'a> {
    pub fn open(programs: &'a Programs) -> io::Result<Self> {
        Ok(Self { socket: Socket::open(libc::NETLINK_ROUTE)?, programs, lacks_actions: false })
    }

    pub fn list(&mut self, ifindex: u32, parent: Parent) -> Result<Vec<Filter>> {
        filters::list(&mut self.socket, ifindex, parent).context("cannot list its tc filters")
    }

    /// `present` is what the parent holds.
    pub fn ensure_first(&mut self, wanted: Wanted<'_>, present: &[Filter]) -> Result<Outcome> {
        let own: Vec<_> = present.iter().filter(|it| it.is_named(wanted.name)).collect();
        let others: Vec<_> = present.iter().filter(|it| it.is_foreign()).collect();
        let ahead: Vec<_> = present.iter().take_while(|it| it.is_foreign()).collect();
        let mut slots: Vec<_> = own.iter().filter_map(|filter| filter.slot).collect();
        let changed = match slots.first() {
            Some(slot) => own[0].program_id != Some(self.program(wanted.program, *slot)?.id),
            None => true,
        };
        self.pin(wanted, changed)?;

        let is_placed =
            ahead.is_empty() && slots.first().is_some_and(|it| it.handle != SPARE_HANDLE);
        let moved = if is_placed { None } else { self.add_in_front(wanted, &others, &mut slots)? };
        let kept = match (moved, slots.first().copied()) {
            (None, Some(slot)) if changed => self.write(wanted, slot).map(|()| slot)?,
            (Some(slot), _) | (None, Some(slot)) => slot,
            (None, None) => {
                let slot = first_open_slot(&others, wanted.handle);
                self.write(wanted, slot).map(|()| slot)?
            }
        };
        for slot in slots.into_iter().filter(|slot| *slot != kept) {
            self.delete(wanted, slot)?;
        }
        let outer = ahead.iter().filter(|_| moved.is_none()).filter_map(|it| it.program_id);
        Ok(Outcome { changed, outer_programs: outer.collect() })
    }

    /// Whether [`Self::ensure_first`] will get in front. Only a try tells if the kernel takes an
    /// action, so an idle one is then left there for it to replace.
    pub fn reserve_front(&mut self, wanted: Wanted<'_>) -> Result<bool> {
        let present = self.list(wanted.ifindex, wanted.parent)?;
        let slot = front_slot(present.first().filter(|it| it.is_foreign()), wanted.handle);
        Ok(slot.is_some_and(|slot| {
            slot.classifier == Classifier::Bpf
                || self.add_action(Wanted { program: IDLE, ..wanted }, slot)
        }))
    }

    /// For a parent that is weir's alone. Returns whether anything changed.
    pub fn ensure_at(
        &mut self,
        wanted: Wanted<'_>,
        priority: u32,
        present: &[Filter],
    ) -> Result<bool> {
        let id = Some(self.programs.get(wanted.program)?.id);
        let changed = !present.iter().any(|it| it.is_named(wanted.name) && it.program_id == id);
        self.pin(wanted, changed)?;
        if changed {
            let slot = Slot { priority, classifier: Classifier::Bpf, handle: wanted.handle };
            self.write(wanted, slot)?;
        }
        Ok(changed)
    }

    /// Verifies what [`Self::replace`] will need.
    pub fn prepare(&mut self, ifindex: u32, name: &str, program: &str) -> Result<()> {
        let found = filters::find(&mut self.socket, ifindex, name)?;
        found.into_iter().try_for_each(|(_, slot)| self.program(program, slot).map(drop))
    }

    /// Gives the filters of this name another program, wherever they are.
    pub fn replace(&mut self, ifindex: u32, name: &str, program: &str, pin: &Path) -> Result<()> {
        for (parent, slot) in filters::find(&mut self.socket, ifindex, name)? {
            let wanted = Wanted { ifindex, parent, name, program, handle: slot.handle, pin };
            self.pin(wanted, true)?;
            self.write(wanted, slot)?;
        }
        Ok(())
    }

    /// `None` if there is no room. `own` is left with the filters that are still to be removed.
    fn add_in_front(
        &mut self,
        wanted: Wanted<'_>,
        others: &[&Filter],
        own: &mut Vec<Slot>,
    ) -> Result<Option<Slot>> {
        let Some(slot) = front_slot(others.first().copied(), wanted.handle) else {
            return Ok(None);
        };
        if slot.classifier == Classifier::U32 {
            return Ok(self.add_action(wanted, slot).then_some(slot));
        }
        if own.contains(&slot) {
            // Only a new filter goes first, so a spare one serves while this is made anew.
            let spare = Slot { handle: SPARE_HANDLE, ..slot };
            self.write(wanted, spare)?;
            self.delete(wanted, slot)?;
            own.push(spare);
        }
        self.write(wanted, slot).map(|()| Some(slot))
    }

    fn add_action(&mut self, wanted: Wanted<'_>, slot: Slot) -> bool {
        if self.lacks_actions {
            return false;
        }
        let Err(error) = self.write(wanted, slot) else { return true };
        let kind = error.downcast_ref().map(io::Error::kind);
        self.lacks_actions = kind == Some(io::ErrorKind::NotFound);
        tracing::debug!(wanted.ifindex, "cannot go ahead of a u32 filter: {error:#}");
        false
    }

    /// The pin comes before the filter: it is how a later agent or a cleanup knows where to look.
    fn pin(&self, wanted: Wanted<'_>, changed: bool) -> Result<()> {
        if changed || !wanted.pin.exists() {
            let program = self.programs.get(wanted.program)?;
            pins::pin(program.as_fd(), wanted.pin).context("cannot pin its program")?;
        }
        Ok(())
    }

    fn program(&self, name: &str, slot: Slot) -> Result<Arc<Program>> {
        match slot.classifier {
            Classifier::Bpf => self.programs.get(name),
            Classifier::U32 => self.programs.get_as(name, Form::Action),
        }
    }

    fn write(&mut self, wanted: Wanted<'_>, slot: Slot) -> Result<()> {
        let (program, place) = (self.program(wanted.program, slot)?, (wanted.parent, slot));
        filters::write(&mut self.socket, wanted.ifindex, place, wanted.name, &program)
            .context("cannot add a tc filter")
    }

    fn delete(&mut self, wanted: Wanted<'_>, slot: Slot) -> Result<()> {
        filters::delete(&mut self.socket, wanted.ifindex, (wanted.parent, slot))
            .context("cannot remove a tc filter")
    }
}

fn classifier_of(filter: &Filter) -> Option<Classifier> {
    filter.slot.map(|slot| slot.classifier)
}

/// A slot that runs before `first`, and takes no priority from others if it can share one.
fn front_slot(first: Option<&Filter>, handle: u32) -> Option<Slot> {
    let bpf = |priority| Some(Slot { priority, classifier: Classifier::Bpf, handle });
    match first.map(|filter| (filter.priority, classifier_of(filter))) {
        None => bpf(PRIORITY),
        Some((priority, _)) if priority > PRIORITY => bpf(PRIORITY),
        Some((priority, Some(Classifier::Bpf))) => bpf(priority),
        Some((priority @ 2.., _)) => bpf(priority - 1),
        Some((priority, Some(classifier))) => {
            Some(Slot { priority, classifier, handle: FIRST_U32_KEY })
        }
        Some((_, None)) => None,
    }
}

fn first_open_slot(others: &[&Filter], handle: u32) -> Slot {
    let mut priority = 1;
    for other in others.iter().filter(|it| classifier_of(it) != Some(Classifier::Bpf)) {
        priority += u32::from(other.priority == priority);
    }
    Slot { priority, classifier: Classifier::Bpf, handle }
}
