//! Whose packets are dropped.

use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;
use weir_abi::diagnosis::{Fault, FaultKey, FaultKind};
use weir_abi::{Address, FrontendKey, Reason, names, tick};

use crate::dataplane::{Maps, now};
use crate::inspect::finding::first_few;
use crate::inspect::{Finding, Level, Names, Tuple};
use crate::units::{age, plural};

/// Long enough to see a request fail, and then to ask why.
const LATELY_SECONDS: u64 = 20;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ServiceDrops {
    pub service: String,
    #[serde(rename = "name", serialize_with = "by_name")]
    pub reason: Reason,
    pub total: u64,
    /// Of the last, which `packet` shows.
    pub age_seconds: u64,
    pub packet: Tuple,
    #[serde(skip)]
    pub has_ended: bool,
}

#[expect(clippy::trivially_copy_pass_by_ref, reason = "serde passes a reference")]
fn by_name<S: serde::Serializer>(reason: &Reason, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(reason.name())
}

/// The latest first.
pub(super) fn read(pin_dir: &Path, maps: &Maps) -> Result<Vec<ServiceDrops>> {
    let faults = Maps::open_other::<FaultKey, Fault>(pin_dir, names::FAULTS)?;
    let (mut names, mut all) = (Names::default(), Vec::new());
    for entry in faults.entries() {
        let (key, fault) = entry.context("cannot read weir_faults")?;
        if let Some(FaultKind::Drop(reason)) = key.kind()
            && let Some(service) = names.learn(maps, key.service)
        {
            all.push(ServiceDrops {
                service: service.into(),
                reason,
                total: fault.count,
                age_seconds: tick::to_duration(tick::since(fault.last, now())).as_secs(),
                packet: (&fault.packet).into(),
                has_ended: has_ended(maps, key.service, reason, &fault)?,
            });
        }
    }
    all.sort_by_cached_key(|it| (it.age_seconds, it.service.clone(), it.reason));
    Ok(all)
}

/// Whether the frontend that lacked a backend has one now.
fn has_ended(maps: &Maps, service: u64, reason: Reason, fault: &Fault) -> Result<bool> {
    if !matches!(reason, Reason::NoEndpoints | Reason::NoLocalEndpoints) {
        return Ok(false);
    }
    let packet = &fault.packet;
    for address in [packet.destination, Address::ANY] {
        let key =
            FrontendKey::new(address, packet.destination_port, packet.protocol, packet.family);
        if let Some(frontend) = maps.frontends.get(&key)?.filter(|it| it.service == service) {
            return Ok(frontend.backend_set(reason == Reason::NoLocalEndpoints).1 != 0);
        }
    }
    Ok(false)
}

/// Whether a sound node with sound Services drops for this reason too, or another finding names
/// the cause.
pub(super) fn is_routine(reason: Reason) -> bool {
    matches!(
        reason,
        Reason::UnknownFlow
            | Reason::TooBig
            | Reason::OrphanFragment
            | Reason::PortInUse
            | Reason::Unclaimed
            | Reason::BackendFailed
            | Reason::BackendGone
    )
}

impl ServiceDrops {
    pub(super) fn is_worth_telling(&self) -> bool {
        self.age_seconds < LATELY_SECONDS && !self.has_ended && !is_routine(self.reason)
    }
}

pub(super) fn findings(all: &[ServiceDrops]) -> Vec<Finding> {
    first_few(all.iter().filter(|it| it.is_worth_telling()).map(|it| {
        let (service, Tuple { source, destination }) = (&it.service, it.packet);
        // A pod's socket has no address yet.
        let from = Some(source.ip()).filter(|ip| !ip.is_unspecified());
        let message = format!(
            "{service}: {} dropped or refused as {}, the last {} ago{} to {destination}.",
            plural(it.total, "packet"),
            it.reason.name(),
            age(it.age_seconds),
            from.map(|ip| format!(" from {ip}")).unwrap_or_default(),
        );
        let remedy = format!("{} `weir explain {service}` shows the rest.", it.reason.meaning());
        Level::Warning.of("drops", message).remedy(remedy)
    }))
}
