//! Walks over a map whatever its type, as bytes.

use std::io;

use aya_obj::generated::bpf_map_type;

use super::sys::map::{PAGE, RawMap};

pub fn for_each_entry(
    map: &RawMap,
    mut visit: impl FnMut(&[u8], &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let (key_length, value_length) = (map.key_length(), map.value_length());
    let shape = map.shape();
    if shape.is(bpf_map_type::BPF_MAP_TYPE_LPM_TRIE) {
        let (mut previous, mut key) = (None::<Vec<u8>>, vec![0; key_length]);
        let mut value = vec![0; value_length];
        while map.next_key(previous.as_deref(), &mut key)? {
            if map.lookup(&key, &mut value)? {
                visit(&key, &value)?;
            }
            previous = Some(key.clone());
        }
        return Ok(());
    }
    if key_length == 0 || value_length == 0 {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let page = PAGE.min(shape.max_entries as usize + 1);
    let (mut keys, mut values) = (vec![0; page * key_length], vec![0; page * value_length]);
    let mut from = None;
    loop {
        let (count, next) = map.lookup_batch(from, &mut keys, &mut values)?;
        let entries = keys.chunks(key_length).zip(values.chunks(value_length));
        entries.take(count).try_for_each(|(key, value)| visit(key, value))?;
        from = next;
        if from.is_none() {
            return Ok(());
        }
    }
}

pub fn count(map: &RawMap) -> io::Result<u64> {
    let mut count = 0;
    for_each_entry(map, |_, _| {
        count += 1;
        Ok(())
    })?;
    Ok(count)
}

/// For a map that nothing else writes meanwhile.
pub fn copy(from: &RawMap, to: &RawMap) -> io::Result<()> {
    for_each_entry(from, |key, value| to.update(key, value))
}
