//! How large the maps are.

use aya_obj::generated::bpf_map_type;
use weir_abi::{Affinity, AffinityKey, Flow, FlowKey, SocketKey, SocketPeer, names};

use super::map::Shape;
use super::memory::memory_limit;

/// One entry for each direction. A flow that is masqueraded through the stack counts twice.
const ENTRIES_PER_FLOW: u32 = 2;
const KI: u32 = 1024;
/// The bytes of a hash map's bucket.
const BUCKET: u64 = 16;
/// How many flows may open while the flow table is copied.
const MOST_WHILE_COPYING: u32 = 8 * KI;

/// The limits that an operator can set.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Sizes {
    pub flows: u32,
    pub pending_flows: u32,
    pub frontends: u32,
    pub backends: u32,
    pub affinity: u32,
    /// How many Services have traffic counters of their own.
    pub service_metrics: u32,
}

impl Default for Sizes {
    fn default() -> Self {
        Self::for_this_machine()
    }
}

impl Sizes {
    /// For loading the programs only to try them.
    pub const SMALL: Self = Self {
        flows: 4 * KI,
        pending_flows: 2 * KI,
        frontends: KI,
        backends: 4 * KI,
        affinity: KI,
        service_metrics: 64,
    };

    /// By the node's memory, and no larger than fits under this process's memory limit.
    pub fn for_this_machine() -> Self {
        Self::for_limit(node_memory(), memory_limit().unwrap_or(u64::MAX))
    }

    /// [`Self::for_this_machine`], but the limit shrinks no map that exists. That could lose
    /// entries, and a map that an earlier pod made does not count towards this pod's limit.
    pub(crate) fn beside(pinned_entries: impl Fn(&str) -> u32) -> Self {
        let (least, most) = (Self::for_this_machine(), Self::for_memory(node_memory()));
        let size = |pinned: u32, of: fn(Self) -> u32| pinned.min(of(most)).max(of(least));
        let flows = |map| pinned_entries(map) / ENTRIES_PER_FLOW;
        Self {
            flows: size(flows(names::FLOWS).saturating_sub(least.pending_flows), |it| it.flows),
            frontends: size(pinned_entries(names::FRONTENDS), |it| it.frontends),
            backends: size(pinned_entries(names::BACKENDS), |it| it.backends),
            affinity: size(pinned_entries(names::AFFINITY), |it| it.affinity),
            ..least
        }
    }

    /// Sizes grow with memory, in powers of two: a hash map pays for that many buckets anyway.
    pub fn for_memory(bytes: u64) -> Self {
        Self::for_limit(bytes, u64::MAX)
    }

    fn for_limit(memory: u64, limit: u64) -> Self {
        let gibibytes = memory.div_ceil(1 << 30).clamp(2, 16).next_power_of_two();
        let mut scales = (0..=gibibytes.ilog2()).rev().map(|power| Self::scaled(1 << power));
        // The rest is for the agent, and for the entries of the Services.
        let for_maps = limit.saturating_sub((limit / 4).max(64 << 20));
        scales.find(|sizes| sizes.bytes_when_full() <= for_maps).unwrap_or(Self::scaled(1))
    }

    /// About the most that a kernel charges for the maps with a full flow table and no Services.
    pub(crate) fn bytes_when_full(&self) -> u64 {
        const FIXED: u64 = 12 << 20;
        // An LRU is allocated in one piece.
        let costs = [
            (names::FLOWS, BUCKET + allocated(element::<FlowKey, Flow>())),
            (names::PENDING, BUCKET + element::<FlowKey, Flow>()),
            (names::EVICTABLE, size_of::<FlowKey>() as u64),
            (names::AFFINITY, BUCKET + allocated(element::<AffinityKey, Affinity>())),
            (names::SOCKETS, BUCKET + element::<SocketKey, SocketPeer>()),
            (names::FRONTENDS, BUCKET),
            (names::SERVICES, BUCKET),
            (names::BACKENDS, BUCKET),
            (names::SEEDS, BUCKET),
            (names::MEMBERS, BUCKET),
        ];
        let sized = costs.map(|(map, each)| each * u64::from(self.entries(map).unwrap_or(0)));
        FIXED + sized.iter().sum::<u64>()
    }

    fn scaled(scale: u32) -> Self {
        Self {
            flows: 64 * KI * scale,
            pending_flows: 4 * KI * scale,
            frontends: 32 * KI * scale,
            backends: 128 * KI * scale,
            affinity: 4 * KI * scale.max(4),
            service_metrics: 1000,
        }
    }

    /// The most entries of a map whose size is not fixed by the programs.
    pub fn entries(&self, map: &str) -> Option<u32> {
        let entries = match map {
            names::FLOWS => {
                self.flows.saturating_add(self.pending_flows).saturating_mul(ENTRIES_PER_FLOW)
            }
            names::PENDING => self.pending_flows.min(MOST_WHILE_COPYING) * ENTRIES_PER_FLOW,
            names::EVICTABLE => self.pending_flows,
            names::FRONTENDS | names::SERVICES => self.frontends,
            names::BACKENDS | names::MEMBERS | names::RANGES => self.backends,
            names::SEEDS => self.backends / 4,
            names::AFFINITY | names::SOCKETS => self.affinity,
            // Slot zero stands for the Services that are not counted.
            names::TRAFFIC => self.service_metrics.min(u16::MAX.into()) + 1,
            _ => return None,
        };
        Some(entries.max(1))
    }

    /// The entries of the map's first segment, which is all of most maps.
    pub(super) fn first_entries(&self, map: &str) -> Option<u32> {
        let first = match map {
            names::FLOWS => 256 * KI,
            names::BACKENDS => 128 * KI,
            names::FRONTENDS | names::MEMBERS => 64 * KI,
            names::SERVICES => 16 * KI,
            names::SEEDS => 4 * KI,
            _ => u32::MAX,
        };
        self.entries(map).map(|limit| if limit / 2 < first { limit } else { first })
    }
}

/// The least that the kernel allocates when it makes a map.
pub(super) fn bytes_when_empty(shape: &Shape) -> u64 {
    let [entries, key, value] =
        [shape.max_entries, shape.key_size, shape.value_size].map(u64::from);
    let buckets = BUCKET * entries.next_power_of_two();
    if shape.is(bpf_map_type::BPF_MAP_TYPE_ARRAY) {
        entries * value
    } else if shape.is(bpf_map_type::BPF_MAP_TYPE_LRU_HASH) {
        buckets + entries * (key + value)
    } else if shape.is(bpf_map_type::BPF_MAP_TYPE_HASH) {
        buckets
    } else {
        0
    }
}

fn node_memory() -> u64 {
    nix::sys::sysinfo::sysinfo().map_or(0, |info| info.ram_total())
}

/// The bytes of an entry of a hash map, with Linux 6.1's `struct htab_elem`, the largest.
const fn element<K, V>() -> u64 {
    (48 + size_of::<K>().next_multiple_of(8) + size_of::<V>().next_multiple_of(8)) as u64
}

/// What `bpf_mem_alloc` takes for an element: it adds a pointer, and rounds up to a size class. The
/// cgroup's accounting adds another.
const fn allocated(element: u64) -> u64 {
    8 + match element + 8 {
        65..=96 => 96,
        129..=192 => 192,
        bytes => bytes.next_power_of_two(),
    }
}

/// The flag that sizes a map.
pub fn flag_for(map: &str) -> Option<&'static str> {
    Some(match map {
        names::FLOWS => "--max-flows",
        names::PENDING | names::EVICTABLE => "--max-pending-flows",
        names::FRONTENDS | names::SERVICES => "--max-frontends",
        names::BACKENDS | names::SEEDS | names::MEMBERS | names::RANGES => "--max-backends",
        names::AFFINITY | names::SOCKETS => "--max-affinity",
        names::TRAFFIC => "--service-metrics",
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_of_16_gib_holds_the_largest_cluster() {
        // The kernel keeps some of the memory to itself.
        let sizes = Sizes::for_memory(15_300 << 20);
        // A ClusterIP, its marker, a NodePort and a balancer address for each Service.
        assert!(sizes.frontends >= 4 * 100_000);
        // Each set may have its successor beside it.
        assert!(sizes.backends >= 2 * 1_000_000);
        assert_eq!(sizes, Sizes::for_memory(1 << 40));
    }

    #[test]
    fn a_limit_only_ever_lowers_the_sizes() {
        let flows =
            |gibibytes: u64, limit: u64| Sizes::for_limit(gibibytes << 30, limit << 20).flows;
        let limits = [32, 128, 192, 256, 512, 1024, 1 << 20];
        assert_eq!(limits.map(|limit| flows(64, limit) / KI), [64, 64, 128, 256, 512, 1024, 1024]);
        assert_eq!(flows(2, 1024), 128 * KI);
    }

    #[test]
    fn a_small_node_gets_an_eighth() {
        assert_eq!(Sizes::for_memory(900 << 20).backends * 8, Sizes::for_memory(16 << 30).backends);
    }
}
