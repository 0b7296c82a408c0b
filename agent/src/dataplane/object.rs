//! The embedded object: its maps' definitions, and its programs on their way into the kernel.
//!
//! aya parses and relocates it, and makes its maps. Types and programs go to the kernel through
//! `sys::load`, since aya loads those only with an `EbpfLoader`, which reads all of the kernel's
//! BTF and cannot address an array's value directly. `docs/architecture.md` has the costs.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use aya::maps::{MapData, MapError};
use aya_obj::btf::BtfFeatures;
use aya_obj::generated::{
    BPF_F_XDP_HAS_FRAGS, bpf_attach_type, bpf_func_id, bpf_map_type, bpf_prog_type,
};
use aya_obj::{EbpfSectionKind, ProgramSection};
use weir_abi::names;

use super::map::{RawMap, Shape};
use super::options::Options;
use super::programs::Programs;
use super::refusal::{explained, remedy};
use super::segments::{Grower, Segments};
use super::sizes::{Sizes, bytes_when_empty, flag_for};
use super::sys::load::{self, Code};
use super::{logs, memory};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/weir.bpf.o"));

pub struct Object {
    parsed: aya_obj::Object,
    btf: Arc<OwnedFd>,
    sizes: Sizes,
}

impl Object {
    pub fn parse(options: &Options) -> Result<Self> {
        let mut parsed = aya_obj::Object::parse(OBJECT).context("the programs are unreadable")?;
        let level = [if options.log { u8::MAX } else { 0 }];
        // x86 keeps reads in order by itself, and the programs skip their barriers there. With
        // the log on, speed is no matter, and the verifier gets to see all of the code.
        let weak_memory = [u8::from(!cfg!(target_arch = "x86_64") || options.log)];
        let evictable = options.sizes.entries(names::EVICTABLE).unwrap_or(0).to_ne_bytes();
        parsed.patch_map_data(HashMap::from([
            (aya_log::LEVEL, (&level[..], false)),
            ("WEIR_WEAK_MEMORY", (&weak_memory[..], true)),
            ("WEIR_EVICTABLE_SLOTS", (&evictable[..], true)),
        ]))?;

        // Linux 6.1 has every feature that aya asks about, bar empty data sections.
        let features = BtfFeatures::new(true, true, true, false, true, true, true, true);
        let types = parsed.fixup_and_sanitize_btf(&features)?;
        let types = types.context("the programs were built without BTF")?.to_bytes();
        let btf = explained("weir's types", |log| load::btf(&types, log))?;
        Ok(Self { parsed, btf: btf.into(), sizes: options.sizes })
    }

    /// The maps that outlive one build of the programs.
    pub fn lasting_maps(&self) -> impl Iterator<Item = &str> {
        let all = self.parsed.maps.keys().map(String::as_str);
        all.filter(|name| name.starts_with("weir_") && !names::SCRATCH.contains(name))
    }

    /// With the entries that the map may come to hold.
    pub fn shape(&self, name: &str) -> Shape {
        let map = &self.parsed.maps[name];
        let max_entries = self.sizes.entries(name).unwrap_or(map.max_entries());
        Shape { max_entries, ..shape_of(map) }
    }

    /// An empty map. Where it can grow, it starts with room for at least `entries`.
    pub fn create(&self, name: &str, entries: u32) -> Result<Segments> {
        let limit = self.shape(name).max_entries;
        let first = self.sizes.first_entries(name).unwrap_or(limit).max(entries).min(limit);
        let map = create(&self.parsed.maps[name], name, first, &self.btf)?;
        Ok(Segments::from(map).with_limit(limit))
    }

    /// Makes the other maps, and points the programs at them all. `pins` is the directory of
    /// `lasting`, whose maps can grow from here on.
    pub fn link(
        mut self,
        lasting: &mut BTreeMap<String, Segments>,
        pins: Option<&Path>,
        log: bool,
    ) -> Result<Programs> {
        let mut maps: BTreeMap<_, _> =
            lasting.iter().map(|(name, map)| (name.clone(), map.first.clone())).collect();
        for (name, index_name) in names::GROWING {
            let slots = self.shape(index_name).max_entries;
            let index = RawMap::array_of(&maps[name], index_name, slots)
                .with_context(|| format!("cannot make {index_name}"))?;
            maps.insert(index_name.to_owned(), index.clone());
            let (definition, btf) = (self.parsed.maps[name].clone(), self.btf.clone());
            let make = Box::new(move |entries| create(&definition, name, entries, &btf));
            let grower = Grower { index, make, pin: pins.map(|pins| pins.join(name)) };
            let growing = lasting[name].clone().with_grower(grower);
            lasting
                .insert(name.to_owned(), growing.with_context(|| format!("cannot open {name}"))?);
        }
        for name in self.parsed.maps.keys() {
            if let Entry::Vacant(slot) = maps.entry(name.clone()) {
                slot.insert(if log && name == logs::MAP {
                    logs::start(OBJECT, self.lasting_maps())
                        .context("cannot read the programs' log")?
                } else {
                    self.create(name, 0)?.first
                });
            }
        }

        let definitions = std::mem::take(&mut self.parsed.maps);
        let sections = self.parsed.functions.keys().map(|(section, _)| *section).collect();
        let descriptors = definitions
            .iter()
            .map(|(name, map)| (name.as_str(), maps[name].as_fd().as_raw_fd(), map));
        self.parsed.relocate_maps(descriptors, &sections)?;
        self.parsed.relocate_calls(&sections)?;

        let singles: Vec<_> = (definitions.iter())
            .filter(|(_, map)| map.map_type() == bpf_map_type::BPF_MAP_TYPE_ARRAY as u32)
            .filter(|(name, map)| name.starts_with("weir_") && map.max_entries() == 1)
            .map(|(name, _)| maps[name].as_fd().as_raw_fd())
            .collect();
        let mut programs = BTreeMap::new();
        for (name, program) in &self.parsed.programs {
            let function = self.parsed.functions.remove(&program.function_key());
            let mut function = function.with_context(|| format!("{name} has no code"))?;
            address_values(&mut function, &singles);
            if name == names::program::DEFERRED {
                remove_redirects(&mut function);
            }
            programs.insert(name.clone(), code(function, &program.section)?);
        }
        let license = std::mem::take(&mut self.parsed.license);
        drop(self.parsed);
        release_freed_memory();
        Ok(Programs::new(programs, license, self.btf, maps))
    }
}

fn shape_of(map: &aya_obj::Map) -> Shape {
    Shape {
        map_type: map.map_type(),
        key_size: map.key_size(),
        value_size: map.value_size(),
        max_entries: map.max_entries(),
        flags: map.map_flags(),
    }
}

fn create(definition: &aya_obj::Map, name: &str, entries: u32, btf: &OwnedFd) -> Result<RawMap> {
    let mut sized = definition.clone();
    sized.set_max_entries(entries);
    // Some kernels fail such a map, and others kill the process that asks for it.
    if memory::memory_limit().is_some_and(|limit| bytes_when_empty(&shape_of(&sized)) > limit) {
        let remedy = memory::remedy(flag_for(name).unwrap_or("--max-flows"));
        bail!("cannot make {name} with {entries} entries{remedy}");
    }
    let made = MapData::create(sized, name, Some(btf.as_fd())).map_err(|error| {
        let MapError::CreateError { io_error: error, .. } = error else { return error.into() };
        let remedy = match (error.raw_os_error(), flag_for(name)) {
            (Some(libc::ENOMEM), Some(flag)) => memory::remedy(flag),
            (Some(libc::E2BIG), Some(flag)) => format!("; lower {flag}"),
            _ => remedy(&error),
        };
        anyhow!("cannot make {name} with {entries} entries: {error}{remedy}")
    })?;
    let map = RawMap::from_fd(made.fd().as_fd().try_clone_to_owned()?)?;
    if !definition.data().is_empty() {
        map.update(&[0; 4], definition.data()).with_context(|| format!("cannot fill {name}"))?;
    }
    if definition.section_kind() == EbpfSectionKind::Rodata {
        map.freeze().with_context(|| format!("cannot freeze {name}"))?;
    }
    Ok(map)
}

/// glibc would keep the parser's megabytes, since the programs' code lies above them in the heap.
fn release_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it touches only memory that has been freed.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Gives the code the address of each of these arrays' only value, in place of the map's.
fn address_values(function: &mut aya_obj::Function, arrays: &[RawFd]) {
    const LOAD_WIDE: u8 = 0x18;
    const MAP: u8 = 1;
    const MAP_VALUE: u8 = 2;
    for instruction in &mut function.instructions {
        let names_a_map = instruction.code == LOAD_WIDE && instruction.src_reg() == MAP;
        if names_a_map && arrays.contains(&instruction.imm) {
            instruction.set_src_reg(MAP_VALUE);
        }
    }
}

/// A qdisc ignores its filter's redirect. Since Linux 6.11 the helpers also write to a context that
/// only tc's hooks set up, so a filter there must never call them.
fn remove_redirects(function: &mut aya_obj::Function) {
    use bpf_func_id::{
        BPF_FUNC_clone_redirect, BPF_FUNC_redirect, BPF_FUNC_redirect_neigh, BPF_FUNC_redirect_peer,
    };
    const CALL: u8 = 0x85;
    const MOVE: u8 = 0xb7;
    let helpers = [
        BPF_FUNC_redirect,
        BPF_FUNC_redirect_neigh,
        BPF_FUNC_redirect_peer,
        BPF_FUNC_clone_redirect,
    ];
    for instruction in &mut function.instructions {
        let calls_a_helper = instruction.code == CALL && instruction.src_reg() == 0;
        if calls_a_helper && helpers.iter().any(|helper| *helper as i32 == instruction.imm) {
            // A call's destination register is zero, which is also where its result goes.
            (instruction.code, instruction.imm) = (MOVE, -libc::EOPNOTSUPP);
        }
    }
}

fn code(function: aya_obj::Function, section: &ProgramSection) -> Result<Code> {
    let (program_type, attach_type, flags) = match section {
        ProgramSection::SchedClassifier => (bpf_prog_type::BPF_PROG_TYPE_SCHED_CLS, 0, 0),
        ProgramSection::Xdp { frags, .. } => (
            bpf_prog_type::BPF_PROG_TYPE_XDP,
            bpf_attach_type::BPF_XDP as u32,
            if *frags { BPF_F_XDP_HAS_FRAGS } else { 0 },
        ),
        ProgramSection::CgroupSockAddr { attach_type } => (
            bpf_prog_type::BPF_PROG_TYPE_CGROUP_SOCK_ADDR,
            bpf_attach_type::from(*attach_type) as u32,
            0,
        ),
        other => bail!("{} is of a kind that weir cannot load: {other:?}", function.name),
    };
    Ok(Code { function, program_type: program_type as u32, attach_type, flags })
}
