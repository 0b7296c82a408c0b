//! The results as tables, and the machine that they came from.

use std::{fs, thread};

use comfy_table::{Table, presets};
use weir_lab::usage::field;

use super::measure::Measure;
use super::results::{Results, real, rounded};
use super::targets;

pub fn title(measure: Measure, services: Option<u32>) -> String {
    match services {
        Some(count) => format!("{}, {} Services", measure.title, rounded(real(count))),
        None => measure.title.to_owned(),
    }
}

/// A row for each measure and a column for each contender, then the targets.
pub fn tables(results: &Results, markdown: bool) -> String {
    let mut contenders = results.distinct(|figure| figure.contender);
    contenders.sort();
    let mut rows = Vec::new();
    for measure in results.distinct(|figure| figure.measure) {
        for services in results.distinct(|figure| figure.services) {
            let figures: Vec<_> =
                contenders.iter().map(|&who| results.get(measure, who, services)).collect();
            if figures.iter().any(Option::is_some) {
                let cells =
                    figures.iter().map(|it| it.map(ToString::to_string).unwrap_or_default());
                let head = [title(measure, services), measure.unit.to_owned()];
                rows.push(head.into_iter().chain(cells).collect());
            }
        }
    }
    let titles = contenders.iter().map(|contender| contender.title());
    let header: Vec<_> = ["Measure", "Unit"].into_iter().chain(titles).collect();
    let tables = [(&header[..], rows), (&targets::HEADER, targets::rows(results))];
    let filled = tables.into_iter().filter(|(_, rows)| !rows.is_empty());
    filled.map(|(header, rows)| table(header, rows, markdown)).collect::<Vec<_>>().join("\n\n")
}

fn table(header: &[&str], rows: Vec<Vec<String>>, markdown: bool) -> String {
    let mut table = Table::new();
    table.load_preset(if markdown { presets::ASCII_MARKDOWN } else { presets::NOTHING });
    table.set_header(header).add_rows(rows).trim_fmt()
}

pub fn machine() -> String {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let processors = read("/proc/cpuinfo");
    let model =
        processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    format!(
        "{}, {} cores, {:.0} GiB, Linux {}",
        model.map_or(std::env::consts::ARCH, |(_, name)| name),
        thread::available_parallelism().map_or(1, usize::from),
        real(field(&read("/proc/meminfo"), "MemTotal:").unwrap_or(0)) / real(1 << 20),
        read("/proc/sys/kernel/osrelease").trim(),
    )
}
