//! Upgrades to another layout of the pins, rollbacks from one, and damage.

use std::fs;

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use weir::dataplane::{Conversion, Entry, Layout, Map, Maps, Options};
use weir::host::{Hooks, Settings};
use weir_abi::{Flow, names};
use weir_tests::{Lab, Signal};

use crate::support::{Traffic, hooks, maps, open, pin_names, probes, serving};

const CONVERTED: u32 = 0x2222_2222;

#[expect(clippy::unnecessary_wraps, reason = "the signature of a conversion")]
fn mark_flow(key: &[u8], value: &[u8]) -> Option<Entry> {
    let flow = Flow { reserved: CONVERTED, ..pod_read_unaligned(value) };
    Some((key.to_vec(), bytes_of(&flow).to_vec()))
}

/// A layout that stores confirmed flows differently.
const NEW_FLOWS: Layout = Layout {
    version: 3,
    formats: &[(names::FLOWS, 3)],
    conversions: &[Conversion { map: names::FLOWS, from_format: 1, convert: mark_flow }],
};

/// A layout that stores only the frontends differently.
pub const NEW_FRONTENDS: Layout =
    Layout { version: 3, formats: &[(names::FRONTENDS, 3)], conversions: &[] };

fn copy<K: Pod, V: Pod>(from: &Map<K, V>, to: &Map<K, V>) {
    for entry in from.entries() {
        let (key, value) = entry.unwrap();
        to.put(&key, &value).unwrap();
    }
}

/// Replaces the agent on `n1` as a release with this layout would, and returns its maps.
pub fn upgrade(lab: &Lab, layout: Layout) -> Maps {
    let (node, old) = (&lab.n1, maps(&lab.n1));
    node.stop(Signal::SIGTERM);
    let before = hooks(node);
    node.enter(|| {
        let dataplane = open(node, &Options { layout, ..Options::default() });
        let settings = Settings {
            cgroup_root: Some(node.cgroup_root().into()),
            config: old.config.only().unwrap(),
            ..Settings::default()
        };
        let attached = Hooks::start(dataplane.clone(), settings).unwrap();
        let new = dataplane.maps();
        assert_eq!(new.frontends.count().unwrap(), 0);
        assert_eq!(hooks(node), before, "the old programs serve until the new maps are filled");

        copy(&old.ports, &new.ports);
        copy(&old.backends, &new.backends);
        copy(&old.members, &new.members);
        copy(&old.frontends, &new.frontends);
        attached.synced().unwrap();
        assert!(hooks(node).iter().all(|hook| !before.contains(hook)));
        assert_eq!(pin_names(node), ["hooks", "maps-v3"]);
        new.clone()
    })
}

#[test]
fn an_upgrade_converts_the_flows_and_a_rollback_says_what_it_lost() {
    let (lab, service) = serving(&[]);
    let traffic = Traffic::held_and_new(&lab, &service);
    let upgraded = upgrade(&lab, NEW_FLOWS);
    traffic.finish();
    assert!(upgraded.flows.entries().any(|entry| entry.unwrap().1.reserved == CONVERTED));

    lab.n1.start(&[]);
    lab.settle();
    let line = lab.n1.wait_for_log("could not migrate");
    assert!(line.contains(names::FLOWS) && line.contains("entries="), "{line}");
    for probe in probes(&lab, &service) {
        probe.answer();
    }
    assert_eq!(pin_names(&lab.n1), ["hooks", "maps-v2"]);
}

#[test]
fn flows_whose_format_stays_survive_an_upgrade_and_its_rollback() {
    let (lab, service) = serving(&[]);
    let flows = maps(&lab.n1).flows.raw().id();
    let traffic = Traffic::held_and_new(&lab, &service);
    assert_eq!(upgrade(&lab, NEW_FRONTENDS).flows.raw().id(), flows);
    lab.n1.start(&[]);
    lab.settle();
    traffic.finish();

    assert_eq!(maps(&lab.n1).flows.raw().id(), flows);
    assert_eq!(pin_names(&lab.n1), ["hooks", "maps-v2"]);
    assert!(!lab.n1.log().contains("could not migrate"));
}

#[test]
fn damaged_pins_are_rebuilt_beside_the_running_programs() {
    let (lab, service) = serving(&[]);
    let traffic = Traffic::held_and_new(&lab, &service);
    lab.n1.stop(Signal::SIGKILL);
    let pin = |name| lab.n1.map_pin(name);
    // One map is missing, one is of the wrong shape, and one is a directory.
    fs::rename(pin(names::BACKENDS), pin(names::MEMBERS)).unwrap();
    fs::remove_file(pin(names::RANGES)).unwrap();
    fs::create_dir(pin(names::RANGES)).unwrap();

    lab.n1.start(&[]);
    lab.settle();
    traffic.finish();
    let line = lab.n1.wait_for_log("damaged");
    assert!(line.contains("weir_backends,weir_members,weir_ranges"), "{line}");
    assert_eq!(pin_names(&lab.n1), ["hooks", "maps-v2"]);
}

#[test]
fn flows_are_found_after_the_presence_filter_was_lost() {
    let (lab, service) = serving(&[]);
    let traffic = Traffic::held(&lab, &service);
    lab.n1.stop(Signal::SIGKILL);
    fs::remove_file(lab.n1.map_pin(names::HINTS)).unwrap();
    fs::remove_file(lab.n1.map_pin(names::RUNTIME)).unwrap();
    lab.n1.start(&[]);
    lab.settle();
    traffic.finish();
}
