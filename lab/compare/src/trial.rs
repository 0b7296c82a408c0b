//! Asks both proxies one question, as often as it takes to tell whether they agree.

use std::collections::BTreeSet;
use std::fmt;

use super::known::{KNOWN, Pair};
use super::objects::Place;
use super::prober::Prober;
use super::question::{Frontend, Outcome, Question};
use super::setup::Setup;

/// A proxy that chooses among ten backends misses a given one this often in 7 of 100,000,000 trials.
const MOST_SAMPLES: usize = 156;
/// Each silence costs a whole timeout.
const MOST_SILENCES: usize = 3;
const STICKY_SAMPLES: usize = 4;

#[derive(Clone, Copy)]
pub struct Trial {
    pub place: Place,
    pub question: Question,
    /// The Service has session affinity.
    pub is_sticky: bool,
    /// The Service has the question's family.
    pub has_family: bool,
}

/// The two labs, and how thoroughly they are asked.
pub struct Judge<'a> {
    pub setup: &'a Setup,
    pub kube_proxy: &'a Prober<'a>,
    pub weir: &'a Prober<'a>,
    /// In the prober's turns.
    pub patience: u32,
    pub least_samples: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Verdict {
    pub kube_proxy: BTreeSet<Outcome>,
    pub weir: BTreeSet<Outcome>,
    pub agrees: bool,
    /// The known differences that it took to agree.
    pub known: BTreeSet<&'static str>,
}

/// What one proxy has done so far.
struct Sample<'a> {
    prober: &'a Prober<'a>,
    place: Place,
    outcomes: BTreeSet<Outcome>,
    count: usize,
    silences: usize,
}

impl<'a> Sample<'a> {
    fn new(prober: &'a Prober<'a>, place: Place) -> Self {
        Self { prober, place, outcomes: BTreeSet::new(), count: 0, silences: 0 }
    }

    /// Asks once more, unless that is futile.
    async fn grow(&mut self, question: Question, patience: u32) -> bool {
        let is_only_silent = self.silences >= MOST_SILENCES && self.outcomes.len() == 1;
        if self.count >= MOST_SAMPLES || is_only_silent || self.silences >= 8 * MOST_SILENCES {
            return false;
        }
        let outcome = self.prober.ask(question, question.target(self.place), patience).await;
        self.count += 1;
        self.silences += usize::from(outcome == Outcome::Silence);
        self.outcomes.insert(outcome);
        true
    }

    /// Takes `count` samples, or fewer if one is a failure.
    async fn fill(&mut self, count: usize, question: Question, patience: u32) {
        let answered = |outcome: &Outcome| matches!(outcome, Outcome::Answer { .. });
        while self.count < count && self.outcomes.iter().all(answered) {
            self.grow(question, patience).await;
        }
    }
}

impl Judge<'_> {
    /// Whichever proxy lacks an outcome of the other's is asked again, until it shows it or cannot.
    pub async fn judge(&self, trial: Trial) -> Verdict {
        let Trial { place, question, has_family, .. } = trial;
        let is_sticky = trial.is_sticky && question.frontend != Frontend::HealthCheck;
        let mut theirs = Sample::new(self.kube_proxy, if is_sticky { place.twin() } else { place });
        let mut ours = Sample::new(self.weir, place);
        let count = self.least_samples + if is_sticky { STICKY_SAMPLES } else { 0 };
        tokio::join!(
            theirs.fill(self.least_samples, question, self.patience),
            ours.fill(count, question, self.patience)
        );
        loop {
            let mut known = BTreeSet::new();
            let mut matches = |kube_proxy: &Outcome, weir: &Outcome| {
                let target = question.target(place);
                let pair =
                    Pair { setup: self.setup, question, has_family, target, kube_proxy, weir };
                let mut rules = KNOWN.iter().filter(|rule| (rule.explains)(&pair));
                kube_proxy == weir || rules.next().map(|rule| known.insert(rule.name)).is_some()
            };
            let (their, our) = (&theirs.outcomes, &ours.outcomes);
            let they_lack = !our.iter().all(|b| their.iter().any(|a| matches(a, b)));
            // With affinity, weir must keep to one of the backends that kube-proxy has for the twin.
            let we_lack = !is_sticky && !their.iter().all(|a| our.iter().any(|b| matches(a, b)));
            let strays = is_sticky && our.len() > 1;
            let grew = (they_lack && theirs.grow(question, self.patience).await)
                | (we_lack && ours.grow(question, self.patience).await);
            if !grew {
                let agrees = !(they_lack || we_lack || strays);
                return Verdict { kube_proxy: theirs.outcomes, weir: ours.outcomes, agrees, known };
            }
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let list = |outcomes: &BTreeSet<Outcome>| {
            outcomes.iter().map(Outcome::to_string).collect::<Vec<_>>().join(", ")
        };
        write!(formatter, "kube-proxy: {} | weir: {}", list(&self.kube_proxy), list(&self.weir))
    }
}
