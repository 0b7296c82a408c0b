//! The map handles, against the kernel.

use std::collections::BTreeMap;

use weir::dataplane::{Dataplane, Options, Sizes};
use weir::plan::{ServiceMaps, WriteError, table};
use weir_abi::{Backend, BackendKey, RangeKey};

#[test]
fn batches_pages_and_full_maps() {
    let dataplane = Dataplane::unpinned(&Options { sizes: Sizes::SMALL, ..Options::default() });
    let dataplane = dataplane.unwrap();
    let (mut tables, backends) = (dataplane.service_maps(), &dataplane.maps().backends);
    let room = backends.capacity();
    let keys: Vec<_> = (0..=room).map(|slot| BackendKey { set: 1, slot, reserved: 0 }).collect();
    let values = vec![Backend { port: 80, ..Backend::default() }; keys.len()];

    let full = tables.put::<table::Backends>(&keys, &values);
    assert!(matches!(full, Err(WriteError::Full { map: "weir_backends" })), "{full:?}");
    let mut seen = BTreeMap::new();
    let count = |key: &BackendKey, _: &Backend| *seen.entry(key.slot).or_insert(0) += 1;
    tables.read_all::<table::Backends>(count).unwrap();
    assert_eq!(seen, (0..room).map(|slot| (slot, 1)).collect());

    // Keys that are gone do not stop a batch.
    let some: Vec<_> = keys.iter().copied().step_by(3).collect();
    tables.delete::<table::Backends>(&some).unwrap();
    assert_eq!(backends.take(&keys[1]).unwrap(), Some(values[1]));
    tables.delete::<table::Backends>(&keys).unwrap();
    assert_eq!(backends.count().unwrap(), 0);

    let ranges = [("10.0.0.0", 8), ("10.1.0.0", 16), ("fd00::", 8)]
        .map(|(network, length)| RangeKey::prefix(7, network.parse().unwrap(), length));
    tables.put::<table::Ranges>(&ranges, &[1; 3]).unwrap();
    tables.delete::<table::Ranges>(&ranges[..1]).unwrap();
    let left = dataplane.maps().ranges.entries().map(|entry| entry.unwrap().0);
    assert_eq!(left.collect::<Vec<_>>(), ranges[1..]);
    assert_eq!(dataplane.maps().ports.count().unwrap(), 65536);
}

#[test]
fn a_map_grows_to_its_limit_and_keeps_each_key_in_one_place() {
    const LIMIT: u32 = 300_000;
    let sizes = Sizes { backends: LIMIT, ..Sizes::SMALL };
    let dataplane = Dataplane::unpinned(&Options { sizes, ..Options::default() }).unwrap();
    let backends = &dataplane.maps().backends;
    assert!(backends.room() < LIMIT / 2);
    let keys: Vec<_> = (0..LIMIT).map(|slot| BackendKey { set: 1, slot, reserved: 0 }).collect();
    let backend = |port| Backend { port, ..Backend::default() };
    for port in [1, 2] {
        backends.put_all(&keys, &vec![backend(port); keys.len()]).unwrap();
        let updated = backends.entries().filter(|entry| entry.as_ref().unwrap().1.port == port);
        assert_eq!((updated.count(), backends.room()), (keys.len(), LIMIT));
    }

    // The room that this leaves in the first segment is for new keys only.
    let (last, new) = (keys[keys.len() - 1], BackendKey { set: 2, ..keys[0] });
    backends.put(&new, &backend(3)).unwrap_err();
    assert!(backends.delete(&keys[0]).unwrap());
    assert!(!backends.put_new(&last, &backend(3)).unwrap());
    backends.put_all(&[last, new], &[backend(3); 2]).unwrap();
    assert_eq!(backends.take(&last).unwrap(), Some(backend(3)));
    assert_eq!([last, new].map(|key| backends.get(&key).unwrap()), [None, Some(backend(3))]);
}
