//! The programs and maps in the kernel: load, pin, attach, read and write.

mod attach;
mod cgroup;
mod cleanup;
mod layout;
mod logs;
mod map;
mod maps;
mod migration;
mod mounts;
mod object;
mod pins;
mod privileges;
mod service_tables;
mod shared;
mod sizes;
mod sys;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use nix::time::{ClockId, clock_gettime};
use weir_abi::{names, tick};

pub use attach::{Attacher, Hook, Mechanism, Outcome, PinnedHook, Survey, Target, pinned_hooks};
pub use cgroup::find_cgroup_root;
pub use cleanup::{Removed, cleanup};
pub use layout::{Conversion, Entry, Layout};
pub use map::{Entries, Map, PerCpuArray, RawMap, Shape};
pub use maps::{Access, Maps};
use migration::Handover;
use object::Object;
pub use object::{Program, Programs};
pub use pins::{Lock, PinDir, layout_path};
pub use privileges::missing_capabilities;
pub use service_tables::ServiceTables;
pub use shared::{HintTable, RuntimeWords, Table as FlowTable};
pub use sizes::{Sizes, flag_for};

pub use crate::compat::dataplane::*;

/// The time on the programs' clock, in [`tick`]s.
pub fn now() -> u32 {
    let time = clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE).expect("Linux has this clock");
    let nanos = std::time::Duration::from(time).as_nanos();
    tick::from_nanos(u64::try_from(nanos).unwrap_or(u64::MAX))
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub sizes: Sizes,
    /// Whether the programs' own log reaches the agent's. If not, the verifier removes its code.
    pub log: bool,
    pub layout: Layout,
    /// Attach with clsact filters even where the kernel has tcx.
    pub force_clsact: bool,
}

/// Loaded programs and their maps. Dropping it detaches nothing that is pinned.
pub struct Dataplane {
    maps: Maps,
    runtime: RuntimeWords,
    hints: HintTable,
    programs: Programs,
    lasting: BTreeMap<String, RawMap>,
    options: Options,
    lock: Option<Lock>,
    /// What is left to do until no hook runs an earlier agent's programs.
    handover: Mutex<Option<Handover>>,
    in_charge: AtomicBool,
}

impl Dataplane {
    /// Adopts the pinned maps, or makes them, and loads the programs over them.
    ///
    /// Where the maps hold the cluster's Services, the pinned hooks run the new programs on return.
    /// Where they had to be made anew, the old programs serve on until [`Self::take_over`].
    pub fn open(mut lock: Lock, options: &Options) -> Result<Arc<Self>> {
        // While one flow table is copied, the other must stay put and hold the new flows.
        if let Some(sizes) = migration::intermediate_sizes(lock.pins(), options) {
            let step = Self::open_once(lock, &Options { sizes, log: false, ..options.clone() })?;
            lock = step.lock.context("the pin directory's lock was lost")?;
        }
        Self::open_once(lock, options).map(Arc::new)
    }

    fn open_once(lock: Lock, options: &Options) -> Result<Self> {
        let object = Object::parse(options)?;
        let pinned = layout::adopt(lock.pins(), &object, &options.layout)?;
        let handover = Handover::prepare(lock.pins(), &options.layout, &pinned)?;
        let has_hooks = !pinned_hooks(lock.pins().path())?.is_empty();

        let mut dataplane = Self::load(object, pinned, options)?;
        dataplane.lock = Some(lock);
        dataplane.handover = Mutex::new(Some(handover));
        dataplane.in_charge = AtomicBool::new(false);
        if !has_hooks || dataplane.runtime.synced().load(Ordering::Relaxed) != 0 {
            dataplane.take_over()?;
        }
        Ok(dataplane)
    }

    /// Loads the programs over fresh maps, with nothing pinned or attached.
    pub fn unpinned(options: &Options) -> Result<Arc<Self>> {
        privileges::require()?;
        let object = Object::parse(options)?;
        let maps = object.lasting_maps().map(|name| Ok((name.to_owned(), object.create(name)?)));
        let maps = maps.collect::<Result<_>>()?;
        Self::load(object, maps, options).map(Arc::new)
    }

    fn load(object: Object, lasting: BTreeMap<String, RawMap>, options: &Options) -> Result<Self> {
        let maps = Maps::from_source(|name| {
            lasting.get(name).cloned().with_context(|| format!("the programs have no map {name}"))
        })?;
        let runtime = RuntimeWords::map(&maps).context("cannot map weir_runtime")?;
        let hints = HintTable::map(&maps).context("cannot map weir_hints")?;
        runtime.epoch().fetch_max(1, Ordering::Relaxed);

        let programs = object.link(&lasting, options.log)?;
        let always = [names::program::INGRESS, names::program::EGRESS];
        programs.load_all(&[&always[..], &names::program::SOCKET].concat())?;
        Ok(Self {
            maps,
            runtime,
            hints,
            programs,
            lasting,
            options: options.clone(),
            lock: None,
            handover: Mutex::new(None),
            in_charge: AtomicBool::new(true),
        })
    }

    /// Makes every pinned hook run these programs, carries the flows over, and removes the maps
    /// that this leaves unused. Does nothing once it has succeeded.
    pub fn take_over(&self) -> Result<()> {
        let mut pending = self.handover.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(handover) = pending.as_ref() {
            let mut attacher = self.attacher()?;
            attacher.load_pinned()?;
            handover.run(self, || attacher.replace_pinned())?;
            *pending = None;
            self.in_charge.store(true, Ordering::Release);
        }
        Ok(())
    }

    /// Whether the hooks run on these maps; false while an earlier agent's programs serve on.
    pub fn is_in_charge(&self) -> bool {
        self.in_charge.load(Ordering::Acquire)
    }

    /// Pins again the maps that something has unpinned, and returns how many.
    pub fn restore_pins(&self) -> Result<u64> {
        let Some(lock) = &self.lock else { return Ok(0) };
        lock.renew()?;
        layout::restore(lock.pins(), &self.options.layout, &self.lasting)
    }

    /// Attaches in the calling thread's network namespace.
    pub fn attacher(&self) -> Result<Attacher<'_>> {
        let lock = self.lock.as_ref().context("hooks need a pin directory")?;
        Attacher::new(lock.pins(), &self.programs, self.options.force_clsact)
    }

    pub fn maps(&self) -> &Maps {
        &self.maps
    }

    pub fn runtime(&self) -> &RuntimeWords {
        &self.runtime
    }

    pub fn hints(&self) -> &HintTable {
        &self.hints
    }

    pub fn programs(&self) -> &Programs {
        &self.programs
    }

    pub fn service_maps(&self) -> ServiceTables {
        ServiceTables::new(self.maps.clone(), self.runtime.clone())
    }
}
