//! Where other owners' programs keep weir from its place on a hook.

use std::path::Path;

use anyhow::{Context, Result};

use super::hooks::Hooks;
use crate::dataplane::{Order, Survey};
use crate::inspect::{Finding, Level};
use crate::units::list;

/// Also takes back what `hooks` finds missing on a link that waits for its CNI.
pub(super) fn findings(pin_dir: &Path, hooks: &mut Hooks) -> Result<Vec<Finding>> {
    let mut survey = Survey::open(pin_dir)?;
    let mut orders = Vec::new();
    for device in hooks.devices.iter_mut().filter(|device| !device.is_unhooked()) {
        let order = survey.order(device.index).context("cannot list other programs")?;
        if order.waiting {
            device.missing.clear();
        }
        orders.push((&*device, order));
    }
    let about = |level: Level, applies: fn(bool, Order) -> bool, what: &str| {
        let devices = orders.iter().filter(|(device, order)| applies(device.is_pod_link(), *order));
        let names: Vec<_> = devices.map(|(device, _)| &device.name).collect();
        (!names.is_empty()).then(|| level.of("neighbours", format!("{}: {what}.", list(names, 5))))
    };
    let waiting =
        about(Level::Note, |_, it| it.waiting, "new, and left to its CNI for a few seconds");
    let behind = about(
        Level::Warning,
        |_, it| it.others_first,
        "another owner's filter runs before weir's, and may keep packets from it",
    );
    let early = about(
        Level::Warning,
        |is_pod_link, it| is_pod_link && it.others_last,
        "other programs run after weir's on egress, so a stateful one may drop Services' replies",
    );
    let uplinks = about(
        Level::Note,
        |is_pod_link, it| !is_pod_link && it.others_last,
        "other programs see backends' addresses on ingress, and Services' on egress",
    );
    let behind = behind.map(|finding| {
        finding.remedy(
            "Have its owner leave priority 1 free, or run Linux 6.6 or later. For a u32 filter, \
             such as the bandwidth plugin's, a kernel with CONFIG_NET_ACT_BPF is enough.",
        )
    });
    let early = early.map(|finding| {
        finding
            .remedy("weir needs the link's root qdisc, or a tbf there. The agent's log says more.")
    });
    Ok([waiting, behind, early, uplinks].into_iter().flatten().collect())
}
