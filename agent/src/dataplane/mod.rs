//! The programs and maps in the kernel: load, pin, attach, read and write.

mod adopt;
pub(crate) mod agent_state;
mod attach;
mod cgroup;
mod cleanup;
mod clock;
mod entries;
mod layout;
mod logs;
mod map;
mod maps;
mod memory;
mod migration;
mod mounts;
mod object;
mod options;
mod pins;
mod privileges;
mod programs;
mod refusal;
mod segments;
mod service_maps;
mod shared;
mod sizes;
mod sys;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use bytemuck::Pod;
use weir_abi::{BackendId, FlowKey, Load, names};

pub(crate) use adopt::pinned_capacity;
pub use attach::{Attacher, Hook, Mechanism, Outcome, PinnedHook, Survey, Target, pinned_hooks};
pub(crate) use attach::{Order, Placement, Site};
pub use cgroup::find_cgroup_root;
pub use cleanup::{Removed, cleanup};
pub use clock::now;
pub use layout::{Conversion, Entry, Layout};
pub use map::{Entries, Map, PerCpuArray, RawMap, Shape};
pub use maps::{Access, Maps};
pub(crate) use memory::{explain_lack_of_memory, memory_limit};
use migration::{MapMigration, Successors};
use object::Object;
pub use options::Options;
pub use pins::{Lock, PinDir, layout_path};
pub use privileges::missing_capabilities;
pub use programs::{Program, Programs};
use segments::Segments;
pub use service_maps::KernelServiceMaps;
pub use shared::{FlowTable, PresenceFilter, RuntimeWords};
pub use sizes::{Sizes, flag_for};

pub use crate::compat::dataplane::*;

/// Loaded programs and their maps. Dropping it detaches nothing that is pinned.
pub struct Dataplane {
    maps: Maps,
    runtime: RuntimeWords,
    presence: PresenceFilter,
    programs: Programs,
    lasting: BTreeMap<String, Segments>,
    options: Options,
    lock: Option<Lock>,
    /// What is left to do until no hook runs an earlier agent's programs.
    migration: Mutex<Option<MapMigration>>,
    in_charge: AtomicBool,
}

impl Dataplane {
    /// Adopts the pinned maps, or makes them, and loads the programs over them.
    ///
    /// Where the maps hold the cluster's Services, the pinned hooks run the new programs on return.
    /// Where they had to be made anew, the old programs serve on until [`Self::take_over`].
    pub fn open(lock: Lock, options: &Options) -> Result<Arc<Self>> {
        let object = Object::parse(options)?;
        let pinned = adopt::adopt(lock.pins(), &object, &options.layout)?;
        let migration = MapMigration::prepare(lock.pins(), &options.layout, &pinned)?;
        let has_hooks = !pinned_hooks(lock.pins().path())?.is_empty();

        let directory = layout_path(lock.pins().path(), options.layout.version);
        let mut dataplane = Self::load(object, pinned, Some(&directory), options)?;
        dataplane.lock = Some(lock);
        dataplane.migration = Mutex::new(Some(migration));
        dataplane.in_charge = AtomicBool::new(false);
        if !has_hooks || dataplane.runtime.synced().load(Ordering::Relaxed) != 0 {
            dataplane.take_over()?;
        }
        Ok(Arc::new(dataplane))
    }

    /// Loads the programs over fresh maps, with nothing pinned or attached.
    pub fn unpinned(options: &Options) -> Result<Arc<Self>> {
        privileges::require()?;
        let object = Object::parse(options)?;
        let maps = object.lasting_maps().map(|name| Ok((name.to_owned(), object.create(name, 0)?)));
        let maps = maps.collect::<Result<_>>()?;
        Self::load(object, maps, None, options).map(Arc::new)
    }

    fn load(
        object: Object,
        mut lasting: BTreeMap<String, Segments>,
        directory: Option<&Path>,
        options: &Options,
    ) -> Result<Self> {
        let programs = object.link(&mut lasting, directory, options.log)?;
        let maps = Maps::from_source(|name| {
            lasting.get(name).cloned().with_context(|| format!("the programs have no map {name}"))
        })?;
        let runtime = RuntimeWords::map(&maps).context("cannot map weir_runtime")?;
        let presence = PresenceFilter::map(&maps).context("cannot map weir_hints")?;
        runtime.epoch().fetch_max(1, Ordering::Relaxed);

        let always = [names::program::INGRESS, names::program::EGRESS];
        programs.load_all(&[&always[..], &names::program::SOCKET].concat())?;
        Ok(Self {
            maps,
            runtime,
            presence,
            programs,
            lasting,
            options: options.clone(),
            lock: None,
            migration: Mutex::new(None),
            in_charge: AtomicBool::new(true),
        })
    }

    /// Makes every pinned hook run these programs, migrates the flows, and removes the maps
    /// that this leaves unused. Does nothing once it has succeeded.
    pub fn take_over(&self) -> Result<()> {
        let mut pending = self.migration.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(migration) = pending.as_ref() {
            let mut attacher = self.attacher()?;
            attacher.load_pinned()?;
            let new =
                Successors { maps: &self.maps, runtime: &self.runtime, presence: &self.presence };
            migration.run(new, || attacher.replace_pinned())?;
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
        adopt::restore(lock.pins(), &self.options.layout, &self.lasting)
    }

    /// Attaches in the calling thread's network namespace.
    pub fn attacher(&self) -> Result<Attacher<'_>> {
        let lock = self.lock.as_ref().context("hooks need a pin directory")?;
        Attacher::new(lock.pins(), &self.programs, self.options.force_clsact)
    }

    pub fn maps(&self) -> &Maps {
        &self.maps
    }

    pub(crate) fn evictable(&self) -> std::io::Result<Map<u32, FlowKey>> {
        Map::of(self.lasting[names::EVICTABLE].clone())
    }

    /// One of the maps that [`Maps`] has no field for.
    #[doc(hidden)]
    pub fn lasting<K: Pod, V: Pod>(&self, name: &str) -> Result<Map<K, V>> {
        Map::of(self.lasting[name].clone())
            .with_context(|| format!("{name} is not the map that weir makes"))
    }

    /// Any map of these programs, be it pinned or not.
    pub(crate) fn loads(&self) -> std::io::Result<Map<BackendId, Load>> {
        Map::new(self.map(names::LOADS).clone())
    }

    pub(crate) fn map(&self, name: &str) -> &RawMap {
        &self.programs.maps[name]
    }

    pub fn runtime(&self) -> &RuntimeWords {
        &self.runtime
    }

    pub fn presence_filter(&self) -> &PresenceFilter {
        &self.presence
    }

    pub fn programs(&self) -> &Programs {
        &self.programs
    }

    pub fn service_maps(&self) -> KernelServiceMaps {
        KernelServiceMaps::new(self.maps.clone(), self.runtime.clone())
            .with_seeds(self.lasting[names::SEEDS].clone())
    }
}
