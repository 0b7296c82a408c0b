//! Findings, each with its remedy below it.

use std::process::ExitCode;

use super::{Screen, TextTable, Tone};
use crate::inspect::{Finding, Level};

pub fn print_findings(screen: &mut Screen, findings: &[Finding]) {
    let mut table = TextTable::new(["RESULT", "CHECK", "DETAIL"]);
    for finding in findings {
        let level = match finding.level {
            Level::Error => Tone::Bad.of("error"),
            Level::Warning => Tone::Warning.of("warning"),
            Level::Unknown => Tone::Warning.of("unknown"),
            Level::Note => Tone::Plain.of("note"),
            Level::Ok => Tone::Good.of("ok"),
        };
        table.row([level, finding.check.into(), (&finding.message).into()]);
        if let Some(remedy) = &finding.remedy {
            table.row(["".into(), "".into(), format!("-> {remedy}").into()]);
        }
    }
    table.print(screen);
}

pub fn exit_code(passed: bool) -> ExitCode {
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
