//! The backends that have failed lately.

use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;
use weir_abi::health::{Failure, Health};
use weir_abi::{Backend, BackendId, names, tick};

use super::{Finding, Level, Names};
use crate::dataplane::{Maps, now};
use crate::model::{describe_backend, likely_cause, symptom};
use crate::units::{age, plural};

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Standing {
    Ejected,
    /// It has failed since its last answer, and only the clients that it failed avoid it.
    Suspect,
    /// It was ejected, and has answered since.
    Returned,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Failing {
    pub service: String,
    pub backend: String,
    pub state: Standing,
    pub reason: &'static str,
    /// Since it began to fail, or returned.
    pub age_seconds: u64,
    pub failures: u32,
    pub ejections: u32,
    #[serde(skip)]
    subject: BackendId,
    #[serde(skip)]
    failure: Failure,
}

/// The gravest first.
pub(crate) fn read(pin_dir: &Path, maps: &Maps) -> Result<Vec<Failing>> {
    let records = Maps::open_other::<BackendId, Health>(pin_dir, names::HEALTH)?;
    let (mut names, mut all) = (Names::default(), Vec::new());
    for entry in records.entries() {
        let (subject, record) = entry.context("cannot read weir_health")?;
        let service = names.learn(maps, subject.service);
        all.extend(service.and_then(|service| Failing::new(service, subject, &record, now())));
    }
    all.sort_by(|a, b| (a.state, &a.service, a.subject).cmp(&(b.state, &b.service, b.subject)));
    Ok(all)
}

/// One for each Service, which names its worst backend.
pub(crate) fn findings(all: &[Failing]) -> Vec<Finding> {
    const MOST: usize = 10;
    let mut told = Vec::<&Failing>::new();
    for one in all.iter().filter(|one| one.is_worth_telling()) {
        if told.len() < MOST && told.iter().all(|other| other.service != one.service) {
            told.push(one);
        }
    }
    let finding = |one: &Failing| {
        let is_alike = |other: &&Failing| other.service == one.service && other.state == one.state;
        let more = match all.iter().filter(is_alike).count() - 1 {
            0 => String::new(),
            others => format!(" It is the same with {}.", plural(others as u64, "other backend")),
        };
        let message = format!("{}: {}{more}", one.service, one.sentence());
        if one.state == Standing::Returned {
            return Level::Note.of("backends", message);
        }
        let remedy =
            format!("{} `weir explain {}` shows the rest.", one.likely_cause(), one.service);
        Level::Warning.of("backends", message).remedy(remedy)
    };
    told.into_iter().map(finding).collect()
}

impl Failing {
    /// `None` for a backend that was never ejected, and is sound now.
    pub fn new(service: &str, subject: BackendId, record: &Health, now: u32) -> Option<Self> {
        let (state, since) = match (record.is_ejected(now), record.is_suspect(now)) {
            (true, _) => (Standing::Ejected, record.suspected),
            (false, true) => (Standing::Suspect, record.suspected),
            _ if record.ejections != 0 && !record.is_void(now) => {
                (Standing::Returned, record.answered)
            }
            _ => return None,
        };
        Some(Self {
            service: service.into(),
            backend: describe_backend(&subject, record),
            state,
            reason: record.failure().name(),
            age_seconds: tick::to_duration(tick::since(since, now)).as_secs(),
            failures: record.failures,
            ejections: record.ejections,
            subject,
            failure: record.failure(),
        })
    }

    /// One lost SYN is not.
    pub fn is_worth_telling(&self) -> bool {
        self.state != Standing::Suspect || self.failure != Failure::Silent || self.age_seconds >= 1
    }

    pub fn concerns(&self, service: u64, backend: &Backend, protocol: u8) -> bool {
        let id = BackendId::new(service, backend.address, backend.port, protocol);
        self.subject == id || self.subject == id.host()
    }

    pub fn likely_cause(&self) -> &'static str {
        likely_cause(self.failure)
    }

    pub fn sentence(&self) -> String {
        let (backend, symptom, age) = (&self.backend, symptom(self.failure), age(self.age_seconds));
        let failures = plural(u64::from(self.failures), "failure");
        match self.state {
            Standing::Ejected => format!(
                "{backend} {symptom} ({failures}; no answer for {age}), and is ejected: it gets a new flow \
                 only as a trial, or if all others fail too."
            ),
            Standing::Suspect => format!("{backend} {symptom} ({failures}; no answer for {age})."),
            Standing::Returned => format!("{backend} was ejected, and has returned."),
        }
    }
}
