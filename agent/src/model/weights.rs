//! What `weir/weight` and `weir/weights` make of the backends of one port.

use std::collections::HashMap;

use weir_abi::{Address, Backend};

use super::{Group, ServicePort, Slice, SliceDetails};

/// What one percent weighs. So no weight reaches 2^24, as the hash requires.
const PERCENT: u64 = 1 << 17;

pub(super) struct Weights<'a> {
    groups: &'a [Group],
    /// Each backend's own weight, and the index of its group; the one past the last for none.
    traits: HashMap<(Address, u16), (u16, usize)>,
}

impl<'a> Weights<'a> {
    /// `None` if nothing gives these slices weights.
    pub fn new<'s>(
        groups: &'a [Group],
        slices: impl Iterator<Item = (&'s Slice, Option<&'s SliceDetails>)> + Clone,
        port: &ServicePort,
    ) -> Option<Self> {
        let weight_of = |details: Option<&SliceDetails>| details?.weight;
        if groups.is_empty() && slices.clone().all(|(_, details)| weight_of(details).is_none()) {
            return None;
        }
        let mut traits = HashMap::new();
        for (slice, details) in slices {
            let weight = weight_of(details).unwrap_or(SliceDetails::USUAL_WEIGHT);
            let mut pods = details.into_iter().flat_map(|details| details.pods.lines());
            for endpoint in &slice.endpoints {
                let pod = pods.next().filter(|pod| !pod.is_empty());
                let group =
                    pod.and_then(|pod| groups.iter().position(|it| matches(&it.pattern, pod)));
                let new = (weight, group.unwrap_or(groups.len()));
                for target in slice.targets(port) {
                    // Of duplicates the heavier stays, whatever the order of the slices.
                    let known = traits.entry((endpoint.address.into(), target)).or_insert(new);
                    *known = new.max(*known);
                }
            }
        }
        Some(Self { groups, traits })
    }

    /// One for each backend of a set. Within a group, they are as the slices' weights.
    pub fn of<'b>(&self, set: impl Iterator<Item = &'b Backend>) -> Vec<u32> {
        let traits = |backend: &Backend| self.traits[&(backend.address, backend.port)];
        let set: Vec<_> = set.map(traits).collect();
        if self.groups.is_empty() {
            return set.iter().map(|(weight, _)| u32::from(*weight)).collect();
        }
        let mut percents: Vec<_> = self.groups.iter().map(|it| u64::from(it.percent)).collect();
        percents.push(100_u64.saturating_sub(percents.iter().sum()));
        let mut totals = vec![0; percents.len()];
        for (weight, group) in &set {
            totals[*group] += u64::from(*weight);
        }
        let weigh = |&(weight, group): &(u16, usize)| {
            let share = percents[group] * PERCENT * u64::from(weight);
            u32::try_from(share.div_ceil(totals[group].max(1))).unwrap_or(u32::MAX)
        };
        set.iter().map(weigh).collect()
    }
}

/// `*` stands for any text. It takes linear time, since tenants choose both the pattern and the name.
fn matches(pattern: &str, name: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = name.strip_prefix(start).and_then(|name| name.strip_suffix(end));
    between
        .and_then(|text| {
            middle.split('*').try_fold(text, |text, part| Some(text.split_once(part)?.1))
        })
        .is_some()
}

#[cfg(test)]
mod tests {
    #[test]
    fn patterns_match_as_a_shells_do() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut text = |letters: &str| -> String {
            (0..random.usize(..7))
                .filter_map(|_| random.choice(letters.as_bytes()).map(|it| char::from(*it)))
                .collect()
        };
        for _ in 0..20_000 {
            let (pattern, name) = (text("ab*"), text("ab"));
            let expected = wildmatch::WildMatch::new(&pattern).matches(&name);
            assert_eq!(super::matches(&pattern, &name), expected, "{pattern:?} and {name:?}");
        }
    }
}
