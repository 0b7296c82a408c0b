//! The maps that the agent shares. `weir_abi::names` says what each holds; the agent sets the sizes
//! given here as 1024. A map that only one stage uses is declared in that stage.

use core::ptr;

use aya_ebpf::{
    bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC},
    btf_maps::{
        Array, ArrayOfMaps, HashMap, LpmTrie, LruHashMap, PerCpuArray, RingBuf, lpm_trie::Key,
    },
    macros::btf_map,
};
use weir_abi::{
    Address, Affinity, AffinityKey, Backend, BackendKey, COUNTER_SLOTS, Config, Device,
    FamilyConfig, Flow, FlowKey, Frontend, FrontendKey, LocalAddress, Member, MemberKey, PortUse,
    Prefix, PresenceFilter, RangeKey, Runtime, Service, SocketKey, SocketPeer, TraceEvent,
    TraceFilter, Traffic, diagnosis::AgentState, family, port_range, prefix_list,
    rendezvous::Seeds,
};

use crate::sys;

const MAPPABLE: usize = BPF_F_MMAPABLE as usize;
/// A hash that takes memory as it fills.
pub type Sparse<K, V, const N: usize = 1024> = HashMap<K, V, N, { BPF_F_NO_PREALLOC as usize }>;
/// The segments that the agent has added to a hash, from slot zero on.
type More<K, V, const N: usize = 1> = ArrayOfMaps<Sparse<K, V>, N>;
type RangeBytes = [u8; size_of::<RangeKey>() - size_of::<u32>()];

#[btf_map(name = "weir_frontends")]
static FRONTENDS: Sparse<FrontendKey, Frontend> = HashMap::new();
#[btf_map(name = "more_frontends")]
static MORE_FRONTENDS: More<FrontendKey, Frontend> = ArrayOfMaps::new();
#[btf_map(name = "weir_backends")]
static BACKENDS: Sparse<BackendKey, Backend> = HashMap::new();
#[btf_map(name = "more_backends")]
static MORE_BACKENDS: More<BackendKey, Backend> = ArrayOfMaps::new();
#[btf_map(name = "weir_seeds")]
static SEEDS: Sparse<BackendKey, Seeds> = HashMap::new();
#[btf_map(name = "more_seeds")]
static MORE_SEEDS: More<BackendKey, Seeds> = ArrayOfMaps::new();
#[btf_map(name = "weir_members")]
static MEMBERS: Sparse<MemberKey, Member> = HashMap::new();
#[btf_map(name = "more_members")]
static MORE_MEMBERS: More<MemberKey, Member> = ArrayOfMaps::new();
#[btf_map(name = "weir_ranges")]
static RANGES: LpmTrie<RangeBytes, u32, 1024> = LpmTrie::new();
#[btf_map(name = "weir_services")]
static SERVICES: Sparse<u64, Service> = HashMap::new();
#[btf_map(name = "more_services")]
static MORE_SERVICES: More<u64, Service> = ArrayOfMaps::new();
#[btf_map(name = "weir_ports")]
static PORTS: Array<PortUse, 65536> = Array::new();

#[btf_map(name = "weir_config")]
pub static CONFIG: Array<Config, 1> = Array::new();
#[btf_map(name = "weir_runtime")]
pub static RUNTIME: Array<Runtime, 1, MAPPABLE> = Array::new();
#[btf_map(name = "weir_devices")]
pub static DEVICES: Sparse<u32, Device, 16384> = HashMap::new();
#[btf_map(name = "weir_addresses")]
static ADDRESSES: Sparse<Address, LocalAddress, 131_072> = HashMap::new();
#[btf_map(name = "weir_prefixes")]
static PREFIXES: LpmTrie<RangeBytes, Prefix, 131_072> = LpmTrie::new();

#[btf_map(name = "weir_flows")]
pub static FLOWS: Sparse<FlowKey, Flow> = HashMap::new();
pub const MORE_FLOW_SEGMENTS: usize = 2;
#[btf_map(name = "more_flows")]
pub static MORE_FLOWS: More<FlowKey, Flow, MORE_FLOW_SEGMENTS> = ArrayOfMaps::new();
#[btf_map(name = "weir_pending")]
pub static PENDING: LruHashMap<FlowKey, Flow, 1024> = LruHashMap::new();
#[btf_map(name = "weir_hints")]
pub static PRESENCE: Array<PresenceFilter, 1, MAPPABLE> = Array::new();
#[btf_map(name = "weir_affinity")]
pub static AFFINITY: Sparse<AffinityKey, Affinity> = HashMap::new();
#[btf_map(name = "weir_sockets")]
pub static SOCKETS: LruHashMap<SocketKey, SocketPeer, 1024> = LruHashMap::new();

#[btf_map(name = "weir_counters")]
pub static COUNTERS: PerCpuArray<u64, { COUNTER_SLOTS as usize }> = PerCpuArray::new();
#[btf_map(name = "weir_traffic")]
pub static TRAFFIC: PerCpuArray<Traffic, 1024> = PerCpuArray::new();
#[btf_map(name = "weir_agent")]
static AGENT: Array<AgentState, 1> = Array::new();
#[btf_map(name = "weir_filter")]
pub static TRACE_FILTER: Array<TraceFilter, 1> = Array::new();
#[btf_map(name = "weir_trace")]
pub static TRACE: RingBuf<TraceEvent, { 1 << 20 }> = RingBuf::new();

/// Borrows a map's element.
///
/// Other CPUs may change the element meanwhile. Every value is plain data that is valid whatever
/// its bytes, and the readers that need a consistent view check their copy.
pub trait Lookup<K, V> {
    fn pointer(&self, key: &K) -> Option<*mut V>;

    #[inline(always)]
    fn find<'run>(&self, key: &K) -> Option<&'run mut V> {
        // SAFETY: RCU keeps the element's memory for as long as the program runs.
        self.pointer(key).map(|element| unsafe { &mut *element })
    }
}

impl<K, V, const N: usize, const F: usize> Lookup<K, V> for HashMap<K, V, N, F> {
    #[inline(always)]
    fn pointer(&self, key: &K) -> Option<*mut V> {
        self.get_ptr_mut(key)
    }
}

impl<K, V, const N: usize, const F: usize> Lookup<K, V> for LruHashMap<K, V, N, F> {
    #[inline(always)]
    fn pointer(&self, key: &K) -> Option<*mut V> {
        self.get_ptr_mut(key)
    }
}

impl<V, const N: usize, const F: usize> Lookup<u32, V> for Array<V, N, F> {
    #[inline(always)]
    fn pointer(&self, index: &u32) -> Option<*mut V> {
        self.get_ptr_mut(*index)
    }
}

impl<V, const N: usize, const F: usize> Lookup<u32, V> for PerCpuArray<V, N, F> {
    #[inline(always)]
    fn pointer(&self, index: &u32) -> Option<*mut V> {
        self.get_ptr_mut(*index)
    }
}

/// Borrows the value of an array of one. The loader makes such a map's address that of its value,
/// so this costs no lookup, and no lookup works.
pub trait Only<V> {
    fn only<'run>(&self) -> &'run mut V;
}

impl<V, const F: usize> Only<V> for Array<V, 1, F> {
    #[inline(always)]
    fn only<'run>(&self) -> &'run mut V {
        // SAFETY: the value lives as long as the program, and is shared as in `Lookup`.
        unsafe { &mut *sys::disguised(ptr::from_ref(self)) }
    }
}

#[inline(always)]
fn find_in_either<'run, K, V>(first: &Sparse<K, V>, more: &More<K, V>, key: &K) -> Option<&'run V> {
    first.find(key).or_else(|| more.get(0)?.find(key)).map(|value| &*value)
}

#[inline(always)]
pub fn frontend<'run>(key: &FrontendKey) -> Option<&'run Frontend> {
    find_in_either(&FRONTENDS, &MORE_FRONTENDS, key)
}

#[inline(always)]
pub fn backend<'run>(key: &BackendKey) -> Option<&'run Backend> {
    find_in_either(&BACKENDS, &MORE_BACKENDS, key)
}

#[inline(always)]
pub fn seeds<'run>(key: &BackendKey) -> Option<&'run Seeds> {
    find_in_either(&SEEDS, &MORE_SEEDS, key)
}

#[inline(always)]
pub fn member<'run>(key: &MemberKey) -> Option<&'run Member> {
    find_in_either(&MEMBERS, &MORE_MEMBERS, key)
}

#[inline(always)]
pub fn port_use(port: u16) -> PortUse {
    PORTS.get(port.into()).copied().unwrap_or_default()
}

/// The levels at which the address may have port ranges.
#[inline(always)]
pub fn range_levels(address: &Address) -> u32 {
    range_use(address).map_or(0, PortUse::range_levels)
}

#[inline(always)]
fn range_use(address: &Address) -> Option<&'static PortUse> {
    PORTS.get(port_range::ANY_RANGE).filter(|flags| flags.announces_ranges())?;
    PORTS.get(port_range::index(address))
}

/// Whether a frontend with an address may be here.
#[inline(always)]
pub fn may_be_frontend(address: &Address, port: u16) -> bool {
    port_use(port).frontend != 0 || range_levels(address) != 0
}

/// The same for a NodePort too.
#[inline(always)]
pub fn may_be_served(address: &Address, port: u16) -> bool {
    let PortUse { frontend, node_port, .. } = port_use(port);
    frontend | node_port != 0 || range_levels(address) != 0
}

/// Whether the packet's destination may be a frontend that tunnels.
#[inline(always)]
pub fn may_be_tunnelled(key: &FlowKey) -> bool {
    port_use(key.destination_port).is_tunnelled()
        || range_use(&key.destination).is_some_and(PortUse::has_tunnelled_range)
}

#[inline(always)]
pub fn family_config<'run>(family: u8) -> &'run FamilyConfig {
    &CONFIG.only().families[family::index(family)]
}

#[inline(always)]
fn trie_key(key: &RangeKey) -> &Key<RangeBytes> {
    // SAFETY: a `RangeKey` is a prefix length followed by `RangeBytes`, as this `Key` is.
    unsafe { &*ptr::from_ref(key).cast() }
}

#[inline(always)]
pub fn in_ranges(list: u64, address: Address, family: u8) -> bool {
    RANGES.get(trie_key(&RangeKey::host(list, address, family))).is_some()
}

/// The longest prefix in one of `prefix_list` that holds `address`.
#[inline(never)]
pub fn prefix(list: u64, address: &Address, family: u8) -> Option<&'static Prefix> {
    PREFIXES.get(trie_key(&RangeKey::host(list, *address, family)))
}

/// Whether a device has this address.
#[inline(always)]
pub fn is_node_address(address: Address) -> bool {
    ADDRESSES.find(&address).is_some()
}

/// What the node knows of an address that the kernel delivers locally, loopback aside.
#[inline(always)]
pub fn local_address<'run>(address: &Address, family: u8) -> Option<&'run LocalAddress> {
    match ADDRESSES.find(address) {
        Some(local) => Some(local),
        None if family_config(family).has_local_prefixes() => {
            prefix(prefix_list::LOCAL, address, family).map(|prefix| &prefix.local)
        }
        None => None,
    }
}
