//! Aligned columns, for a stream of rows too: a column only ever grows.

use super::{Cell, Screen, Tone};

const GAP: usize = 3;

pub struct TextTable<const N: usize> {
    /// Until it has been printed.
    head: Option<[Cell; N]>,
    rows: Vec<[Cell; N]>,
    widths: [usize; N],
    /// How many columns are shown without `-o wide`.
    narrow: usize,
}

impl<const N: usize> TextTable<N> {
    pub fn new(head: [&str; N]) -> Self {
        let head = head.map(|title| Tone::Strong.of(title));
        let widths = head.each_ref().map(Cell::width);
        Self { head: Some(head), rows: Vec::new(), widths, narrow: N }
    }

    /// Shows the last `count` columns only with `-o wide`.
    pub fn wide_columns(self, count: usize) -> Self {
        Self { narrow: N - count, ..self }
    }

    /// Leaves room for a live stream's later rows, so that its columns seldom move.
    pub fn at_least(self, widths: [usize; N]) -> Self {
        Self {
            widths: std::array::from_fn(|column| self.widths[column].max(widths[column])),
            ..self
        }
    }

    pub fn row(&mut self, cells: [Cell; N]) {
        for (width, cell) in self.widths.iter_mut().zip(&cells) {
            *width = cell.width().max(*width);
        }
        self.rows.push(cells);
    }

    /// Prints the rows that were added since the last call, under the head if they are the first.
    pub fn print(&mut self, screen: &mut Screen) {
        if self.rows.is_empty() {
            return;
        }
        let shown = if screen.is_wide() { N } else { self.narrow };
        for row in self.head.take().into_iter().chain(self.rows.drain(..)) {
            for (cell, width) in row.iter().zip(self.widths).take(shown) {
                screen.put(cell, width + GAP - cell.width());
            }
            screen.end_line();
        }
    }
}
