//! The seeds by which the consistent hash scores a set's backends.

use bytemuck::Zeroable;
use sha2::{Digest, Sha256};
use weir_abi::Backend;
use weir_abi::rendezvous::{RUN, Seeds};

/// Of an endpoint that nothing gives a weight.
pub(super) const USUAL_WEIGHT: u32 = 100;

/// Every node, of every release, must give a backend the same.
fn seed(backend: &Backend) -> u32 {
    let hash =
        Sha256::new().chain_update(backend.address.octets).chain_update(backend.port.to_be_bytes());
    let digest: [u8; 32] = hash.finalize().into();
    u32::from_be_bytes(digest.as_chunks().0[0])
}

/// For a set that has these groups in this order, each with its weight.
pub(super) fn runs(groups: &[(&[Backend], u32)]) -> Vec<Seeds> {
    let (mut runs, mut first_slot) = (Vec::new(), 0);
    let active = || groups.iter().filter(|(backends, weight)| !backends.is_empty() && *weight != 0);
    let uneven = active().zip(active().skip(1)).any(|(one, next)| one.1 != next.1).into();
    for &(backends, weight) in groups {
        for part in backends.chunks(RUN) {
            let mut run = Seeds { first_slot, weight, uneven, ..Seeds::zeroed() };
            for (place, backend) in run.seeds.iter_mut().zip(part) {
                (*place, run.length, first_slot) = (seed(backend), run.length + 1, first_slot + 1);
            }
            runs.push(run);
        }
    }
    runs.last_mut().into_iter().for_each(|run| run.last = 1);
    runs
}

#[cfg(test)]
mod tests;
