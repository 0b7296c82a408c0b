//! Takes from a case and its setup whatever its difference can do without.

use std::fmt;

use super::arena::Arena;
use super::case::{Case, Change};
use super::question::Question;
use super::setup::Setup;
use super::trial::Verdict;

pub struct Witness {
    pub setup: Setup,
    pub case: Case,
    pub question: Question,
    pub verdict: Verdict,
}

impl Witness {
    pub fn shrink(&mut self, arena: &Arena) {
        self.case.changes.retain(|change| change.step <= self.question.step);
        if self.question.step > 0 {
            self.try_in_one_step(arena);
        }
        while self.drop_changes(arena) {}
        if self.setup.plainest().is_some_and(|setup| self.try_setup(arena, setup)) {
            return;
        }
        while self.setup.simpler().into_iter().any(|setup| self.try_setup(arena, setup)) {}
    }

    /// Most differences lie in a state, and not in the way there.
    fn try_in_one_step(&mut self, arena: &Arena) {
        let mut setup = self.setup.clone();
        setup.zones.fill(self.setup.zones[self.question.step]);
        let changes = self.case.changes.iter().map(|&change| Change { step: 0, ..change });
        let case = Case { changes: changes.collect() };
        self.adopt_first(arena, setup, &[case], Question { step: 0, ..self.question });
    }

    /// Finds the changes that can each go, then drops as many of them as can go together.
    fn drop_changes(&mut self, arena: &Arena) -> bool {
        let without = |indices: &[usize]| {
            let changes = self.case.changes.iter().enumerate();
            let kept = changes.filter(|(index, _)| !indices.contains(index));
            Case { changes: kept.map(|(_, &change)| change).collect() }
        };
        let cases: Vec<_> = (0..self.case.changes.len()).map(|index| without(&[index])).collect();
        let findings = arena.play(&self.setup, &cases, Some(self.question));
        let spare: Vec<_> = findings.differences.iter().map(|difference| difference.case).collect();
        let cases: Vec<_> = (1..=spare.len()).rev().map(|count| without(&spare[..count])).collect();
        !cases.is_empty() && self.adopt_first(arena, self.setup.clone(), &cases, self.question)
    }

    fn try_setup(&mut self, arena: &Arena, setup: Setup) -> bool {
        let cases = [self.case.clone()];
        self.adopt_first(arena, setup, &cases, self.question)
    }

    /// Becomes the first of `cases` that still differs, if there is one.
    fn adopt_first(
        &mut self,
        arena: &Arena,
        setup: Setup,
        cases: &[Case],
        question: Question,
    ) -> bool {
        let findings = arena.play(&setup, cases, Some(question));
        let Some(first) = findings.differences.into_iter().next() else { return false };
        *self = Self { setup, case: cases[first.case].clone(), question, verdict: first.verdict };
        true
    }
}

impl fmt::Display for Witness {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { setup, case, question, verdict } = self;
        write!(formatter, "  {setup}\n{case}  {question}\n  {verdict}")
    }
}
