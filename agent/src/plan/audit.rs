//! Compares the maps with what was written to them, a page at a time, and undoes any edits.

use weir_abi::{FrontendKey, MemberKey, RangeKey, names};

use super::installed::Installed;
use super::map_cache::{Fault, ServiceMapCache};
use super::table::{Backends, Runs};
use super::{Cursor, ServiceMaps, ServiceTable};

/// Where the audit of a table with a [`ServiceMapCache`] stands.
#[derive(Clone, Copy)]
pub(super) enum Pass<K> {
    Map(Cursor),
    Cache(Option<K>),
}

impl<K> Pass<K> {
    const START: Self = Self::Map(Cursor(0));
}

/// In the order of writing, so that nothing is restored before what it points at.
#[derive(Clone, Copy)]
pub(super) enum Audit {
    Ports(Option<u32>),
    Records(Pass<u64>),
    Ranges(Pass<RangeKey>),
    ResetSums(Option<u64>),
    Backends(Cursor),
    Runs(Cursor),
    CheckSums(Option<u64>),
    Members(Pass<MemberKey>),
    Frontends(Pass<FrontendKey>),
}

impl Audit {
    /// A port's flag that nobody asked for is harmless, so that table is not searched for strays.
    pub const START: Self = Self::Ports(None);

    /// Does one slice, and returns what is left.
    pub fn advance<M: ServiceMaps>(self, it: &mut Installed<M>) -> Result<Option<Self>, Fault> {
        let mut repairs = 0;
        let next = self.slice(it, &mut repairs);
        if repairs > 0 {
            it.report.repairs.push((self.map(), repairs));
            it.report.udp_backends_left = true;
        }
        next
    }

    fn map(self) -> &'static str {
        match self {
            Self::Ports(_) => names::PORTS,
            Self::Records(_) => names::SERVICES,
            Self::Ranges(_) => names::RANGES,
            Self::ResetSums(_) | Self::Backends(_) | Self::CheckSums(_) => names::BACKENDS,
            Self::Runs(_) => names::SEEDS,
            Self::Members(_) => names::MEMBERS,
            Self::Frontends(_) => names::FRONTENDS,
        }
    }

    fn slice<M: ServiceMaps>(
        self,
        it: &mut Installed<M>,
        repairs: &mut usize,
    ) -> Result<Option<Self>, Fault> {
        let maps = &mut it.maps;
        Ok(Some(match self {
            Self::Ports(after) => (it.ports.audit_missing(maps, after, repairs)?)
                .map_or(Self::Records(Pass::START), |last| Self::Ports(Some(last))),
            Self::Records(pass) => advance(&mut it.records, maps, pass, repairs)?
                .map_or(Self::Ranges(Pass::START), Self::Records),
            Self::Ranges(pass) => advance(&mut it.lists.entries, maps, pass, repairs)?
                .map_or(Self::ResetSums(None), Self::Ranges),
            Self::ResetSums(after) => (it.sets.audit_reset(after))
                .map_or(Self::Backends(Cursor::default()), |last| Self::ResetSums(Some(last))),
            Self::Backends(from) => (it.sets.audit_page::<Backends>(maps, from, repairs)?)
                .map_or(Self::Runs(Cursor::default()), Self::Backends),
            Self::Runs(_) if !maps.keep_seeds() => Self::CheckSums(None),
            Self::Runs(from) => (it.sets.audit_page::<Runs>(maps, from, repairs)?)
                .map_or(Self::CheckSums(None), Self::Runs),
            Self::CheckSums(after) => check_sums(it, after, repairs)
                .map_or(Self::Members(Pass::START), |last| Self::CheckSums(Some(last))),
            Self::Members(pass) => advance(&mut it.members, maps, pass, repairs)?
                .map_or(Self::Frontends(Pass::START), Self::Members),
            Self::Frontends(pass) => {
                return Ok(advance(&mut it.frontends, maps, pass, repairs)?.map(Self::Frontends));
            }
        }))
    }
}

fn advance<T: ServiceTable>(
    cache: &mut ServiceMapCache<T>,
    maps: &mut impl ServiceMaps,
    pass: Pass<T::Key>,
    repairs: &mut usize,
) -> Result<Option<Pass<T::Key>>, Fault> {
    Ok(match pass {
        Pass::Map(from) => {
            Some(cache.audit_page(maps, from, repairs)?.map_or(Pass::Cache(None), Pass::Map))
        }
        Pass::Cache(after) => {
            cache.audit_missing(maps, after, repairs)?.map(|last| Pass::Cache(Some(last)))
        }
    })
}

/// A set's content is not kept, so the Services that hold a damaged one write it again.
fn check_sums<M>(it: &mut Installed<M>, after: Option<u64>, repairs: &mut usize) -> Option<u64> {
    let mut damaged = Vec::new();
    let last = it.sets.audit_sums(after, &mut damaged);
    if !damaged.is_empty() {
        *repairs += damaged.len();
        let is_damaged = |set| damaged.binary_search(set).is_ok();
        let holders = it.shares.iter().filter(|(_, share)| share.sets.iter().any(is_damaged));
        it.revisit.extend(holders.map(|(id, _)| id));
    }
    last
}
