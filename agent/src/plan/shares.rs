//! The alias table by which the algorithms that do not hash follow a set's weights.

use bytemuck::Zeroable;
use weir_abi::rendezvous::Seeds;
use weir_abi::shares::{PER_RUN, Share};

/// For a set with these weights, none of which is zero.
pub(super) fn runs(weights: &[u32]) -> Vec<Seeds> {
    let run = |shares: &[Share]| {
        let mut run = Seeds::zeroed();
        run.shares_mut()[..shares.len()].copy_from_slice(shares);
        run
    };
    table(weights).chunks(PER_RUN as usize).map(run).collect()
}

/// Each slot stands for the mean weight. A lighter backend leaves the rest of its slot to a heavier one.
fn table(weights: &[u32]) -> Vec<Share> {
    let whole = |(alias, &weight)| Share { kept: 0, alias, weight, reserved: 0 };
    let mut shares: Vec<_> = (0..).zip(weights).map(whole).collect();
    // Scaled by the number of slots, so that the mean is a whole number.
    let mean: u128 = weights.iter().copied().map(u128::from).sum();
    let mut left: Vec<_> =
        weights.iter().map(|it| u128::from(*it) * weights.len() as u128).collect();
    let (mut light, mut heavy): (Vec<_>, Vec<_>) = (0..left.len()).partition(|at| left[*at] < mean);
    while let (Some(slot), Some(&donor)) = (light.pop(), heavy.last()) {
        shares[slot].kept = u32::try_from((left[slot] << 32) / mean).unwrap_or(u32::MAX);
        shares[slot].alias = u32::try_from(donor).unwrap_or(u32::MAX);
        left[donor] -= mean - left[slot];
        if left[donor] < mean {
            light.extend(heavy.pop());
        }
    }
    shares
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn in_any_run_of_rounds_each_backend_gets_its_share() {
        const ROUNDS: u32 = 2000;
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let most = [3, 100, 1 << 24][random.usize(..3)];
            let weights: Vec<_> = (0..random.usize(1..12)).map(|_| random.u32(1..most)).collect();
            let (shares, start) = (table(&weights), random.u32(..1 << 30));
            let mut flows = vec![0_u32; weights.len()];
            for round in start..start + ROUNDS {
                for (slot, share) in (0..).zip(&shares) {
                    flows[share.settle(slot, share.toss_in(round)) as usize] += 1;
                }
            }
            let (all, total) =
                (f64::from(flows.iter().sum::<u32>()), f64::from(weights.iter().sum::<u32>()));
            for (found, weight) in flows.iter().zip(&weights) {
                let error = f64::from(*found) - all * f64::from(*weight) / total;
                assert!(error.abs() <= all / f64::from(ROUNDS), "{flows:?} for {weights:?}");
            }
        }
    }
}
