//! The samples, and their middle and spread.

use std::fmt;

use serde::Serialize;

use super::contender::Contender;
use super::measure::Measure;

#[derive(Serialize)]
pub struct Figure {
    #[serde(flatten)]
    pub measure: Measure,
    pub contender: Contender,
    /// How many Services there were, where that varies.
    pub services: Option<u32>,
    pub samples: Vec<f64>,
}

impl Figure {
    pub fn median(&self) -> f64 {
        self.quartile(2)
    }

    /// Interpolates between samples.
    pub fn quartile(&self, which: u8) -> f64 {
        let mut sorted = self.samples.clone();
        sorted.sort_by(f64::total_cmp);
        let quarters = (sorted.len() - 1) * usize::from(which);
        let (below, above) = (sorted[quarters / 4], sorted[quarters.div_ceil(4)]);
        below + (above - below) * real(quarters % 4) / 4.0
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let [low, median, high] = [1, 2, 3].map(|which| rounded(self.quartile(which)));
        if low == high {
            formatter.write_str(&median)
        } else {
            write!(formatter, "{median} ({low}–{high})")
        }
    }
}

/// In the order in which they were first measured.
#[derive(Default, Serialize)]
pub struct Results(pub Vec<Figure>);

impl Results {
    pub fn add(
        &mut self,
        measure: Measure,
        contender: Contender,
        services: Option<u32>,
        value: f64,
    ) {
        match self.position(measure, contender, services) {
            Some(index) => self.0[index].samples.push(value),
            None => self.0.push(Figure { measure, contender, services, samples: vec![value] }),
        }
    }

    pub fn get(
        &self,
        measure: Measure,
        contender: Contender,
        services: Option<u32>,
    ) -> Option<&Figure> {
        self.position(measure, contender, services).map(|index| &self.0[index])
    }

    fn position(
        &self,
        measure: Measure,
        contender: Contender,
        services: Option<u32>,
    ) -> Option<usize> {
        let wanted = (measure, contender, services);
        self.0.iter().position(|it| (it.measure, it.contender, it.services) == wanted)
    }

    /// The distinct values of something about the figures, in their order.
    pub fn distinct<T: PartialEq>(&self, of: impl Fn(&Figure) -> T) -> Vec<T> {
        let mut values = Vec::new();
        for value in self.0.iter().map(of) {
            if !values.contains(&value) {
                values.push(value);
            }
        }
        values
    }
}

/// A count, for arithmetic.
#[expect(clippy::cast_precision_loss, reason = "no count here nears 2^53")]
pub fn real(count: impl TryInto<u64>) -> f64 {
    count.try_into().unwrap_or(u64::MAX) as f64
}

/// To three digits, or to a whole number.
pub fn rounded(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0, 0.1].iter().take_while(|&&bound| value.abs() < bound).count();
    if decimals == 0 || value.fract() == 0.0 {
        grouped(&format!("{value:.0}"))
    } else {
        format!("{value:.decimals$}")
    }
}

fn grouped(digits: &str) -> String {
    match digits.len().checked_sub(3).map(|at| digits.split_at(at)) {
        Some((head, tail)) if !["", "-"].contains(&head) => format!("{},{tail}", grouped(head)),
        _ => digits.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::super::measure::PACKET;
    use super::*;

    #[test]
    fn a_figure_shows_its_median_and_quartiles() {
        let mut results = Results::default();
        for value in [4000.0, 1000.0, 3000.0, 2000.0] {
            results.add(PACKET, Contender::Weir, None, value);
        }
        results.add(PACKET, Contender::Weir, Some(10), 0.04567);
        assert_eq!(results.0[0].to_string(), "2,500 (1,750–3,250)");
        assert_eq!(results.0[1].to_string(), "0.0457");
    }
}
