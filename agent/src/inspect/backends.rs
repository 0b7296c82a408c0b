//! The backends that fail, or have just returned, from all that shows it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;
use weir_abi::diagnosis::Timing;
use weir_abi::health::{Failure, Health, LIFETIME};
use weir_abi::{Backend, BackendId, names, protocol, tick};

use super::routes::{self, Routes};
use super::{Finding, Level, Names};
use crate::dataplane::{Maps, now};
use crate::model::{describe_backend, likely_cause, symptom};
use crate::units::{age, list, plural};

const DNS_PORT: u16 = 53;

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
    #[serde(skip)]
    has_route: bool,
}

/// The gravest first.
pub(crate) fn read(pin_dir: &Path, maps: &Maps) -> Result<Vec<Failing>> {
    let mut records = records(pin_dir)?;
    for (subject, timing) in timings(pin_dir)? {
        let is_known = |id| records.get(&id).is_some_and(|it: &Health| it.is_suspect(now()));
        if let Some(record) = silent_resolver(&subject, &timing, now())
            && !is_known(subject)
            && !is_known(subject.host())
            && is_member(maps, &subject)?
        {
            records.insert(subject, record);
        }
    }
    let (mut names, mut all) = (Names::default(), Vec::new());
    for (subject, record) in records {
        let service = names.learn(maps, subject.service);
        all.extend(service.and_then(|service| Failing::new(service, subject, &record, now())));
    }
    let routes = Routes::new(&maps.config.only()?);
    for one in all.iter_mut().filter(|one| one.failure.concerns_host()) {
        one.has_route = !routes.lacks(one.subject.address.into());
    }
    all.sort_by(|a, b| (a.state, &a.service, a.subject).cmp(&(b.state, &b.service, b.subject)));
    Ok(all)
}

pub(crate) fn records(pin_dir: &Path) -> Result<BTreeMap<BackendId, Health>> {
    let records = Maps::open_other(pin_dir, names::HEALTH)?;
    records.entries().collect::<Result<_, _>>().context("cannot read weir_health")
}

pub(crate) fn timings(pin_dir: &Path) -> Result<BTreeMap<BackendId, Timing>> {
    let timings = Maps::open_other(pin_dir, names::TIMINGS)?;
    timings.entries().collect::<Result<_, _>>().context("cannot read weir_timings")
}

/// A timing outlives its backend.
fn is_member(maps: &Maps, backend: &BackendId) -> Result<bool> {
    for entry in maps.members.entries() {
        let (key, _) = entry.context("cannot read weir_members")?;
        if (key.address, key.port) == (backend.address, backend.port) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// A datagram need not be answered, so the programs blame nobody for silence. But a DNS query must be.
fn silent_resolver(subject: &BackendId, timing: &Timing, now: u32) -> Option<Health> {
    let idle = tick::since(timing.sampled, now);
    // The last sample may yet be answered.
    let failures = timing.unanswered.saturating_sub(u32::from(idle < Timing::PERIOD));
    let is_dns = (subject.protocol, subject.port) == (protocol::UDP, DNS_PORT);
    (is_dns && failures >= 2 && idle <= LIFETIME).then(|| {
        let mut record = Health::default();
        let since =
            timing.sampled.wrapping_sub((timing.unanswered - 1).saturating_mul(Timing::PERIOD));
        record.fail(Failure::Silent, subject.port, subject.protocol, since);
        Health { failures, touched: timing.sampled, ..record }
    })
}

/// One for the backends of each Service that fare alike.
pub(crate) fn findings(all: &[Failing]) -> Vec<Finding> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for one in all.iter().filter(|one| one.is_worth_telling()) {
        groups.entry((one.state, &one.service, one.symptom())).or_default().push(one);
    }
    let finding = |group: &Vec<&Failing>| {
        let (one, others) = (group[0], &group[1..]);
        let more = match others {
            [] => String::new(),
            _ => format!(" It is the same with {}.", list(others.iter().map(|it| &it.backend), 5)),
        };
        let message = format!("{}: {}{more}", one.service, one.sentence());
        if one.state == Standing::Returned {
            return Level::Note.of("backends", message);
        }
        let remedy =
            format!("{} `weir explain {}` shows the rest.", one.likely_cause(), one.service);
        Level::Warning.of("backends", message).remedy(remedy)
    };
    super::finding::first_few(groups.values().map(finding))
}

impl Failing {
    /// `None` for a backend that was never ejected, and is sound now.
    fn new(service: &str, subject: BackendId, record: &Health, now: u32) -> Option<Self> {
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
            has_route: true,
        })
    }

    /// One lost SYN is not, until the next has had time to be answered.
    pub fn is_worth_telling(&self) -> bool {
        self.state != Standing::Suspect
            || self.failure != Failure::Silent
            || self.age_seconds >= 1
            || self.failures > 1
    }

    pub fn concerns(&self, service: u64, backend: &Backend, protocol: u8) -> bool {
        let id = BackendId::new(service, backend.address, backend.port, protocol);
        self.subject == id || self.subject == id.host()
    }

    pub fn warns_of(&self, service: &str, address: IpAddr) -> bool {
        self.service == service
            && self.subject.address == address.into()
            && self.state != Standing::Returned
            && self.is_worth_telling()
    }

    /// Completes "it ...".
    pub fn symptom(&self) -> &'static str {
        if self.has_route { symptom(self.failure) } else { routes::SYMPTOM }
    }

    pub fn likely_cause(&self) -> &'static str {
        if self.has_route { likely_cause(self.failure) } else { routes::LIKELY_CAUSE }
    }

    pub fn sentence(&self) -> String {
        let (backend, symptom, age) = (&self.backend, self.symptom(), age(self.age_seconds));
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
