//! Responses that arrive in any pieces, cut short or damaged.

use bytes::Bytes;
use fastrand::Rng;
use serde_json::json;

use crate::k8s::Error;
use crate::k8s::framing::{Encoding, Framer};
use crate::k8s::wire::{self, Object};
use crate::model::Event;

fn field(tag: u32, content: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    prost::encoding::bytes::encode(tag, &content.to_vec(), &mut bytes);
    bytes
}

fn envelope(object: &[u8]) -> Vec<u8> {
    [b"k8s\0", &field(1, &field(1, b"v1"))[..], &field(2, object)].concat()
}

/// A Service with an annotation that is hard on the encoding.
fn item(encoding: Encoding, name: &str) -> Vec<u8> {
    if encoding == Encoding::Json {
        let meta = json!({"name": name, "annotations": {"a": "\\\"}]{[\\"}});
        return json!({"metadata": meta, "spec": {"ports": [{"port": 80}]}}).to_string().into();
    }
    let annotation = [field(1, b"a"), field(2, &[0xff; 200])].concat();
    field(1, &[field(1, name.as_bytes()), field(12, &annotation)].concat())
}

fn list(encoding: Encoding) -> Vec<u8> {
    let [a, b] = ["a", "b"].map(|name| item(encoding, name));
    if encoding == Encoding::Json {
        let end = br#" ], "metadata": {"resourceVersion": "7", "more": {"x": "["}}}"#;
        return [&br#"{"kind": "{", "items": [ "#[..], &a, b",\n", &b, end].concat();
    }
    envelope(&[field(1, &field(2, b"7")), field(2, &a), field(2, &b)].concat())
}

fn frames(framer: &mut Framer, bytes: &[u8], piece: usize) -> Result<Vec<Bytes>, Error> {
    let mut found = Vec::new();
    for piece in bytes.chunks(piece) {
        framer.push(piece);
        while let Some(frame) = framer.pop()? {
            found.push(frame);
        }
    }
    Ok(found)
}

fn read_list(encoding: Encoding, bytes: &[u8], piece: usize) -> Result<Vec<String>, Error> {
    let mut framer = Framer::list(encoding);
    let mut found = Vec::new();
    for frame in frames(&mut framer, bytes, piece)? {
        if let Event::Service(service) =
            encoding.decode::<wire::Service>(frame)?.into_update().event
        {
            found.push(service.key.name().to_owned());
        }
    }
    found.push(framer.finish_list()?);
    Ok(found)
}

#[test]
fn a_list_reads_alike_in_any_pieces_and_never_when_cut_short() {
    for encoding in [Encoding::Protobuf, Encoding::Json] {
        let bytes = list(encoding);
        for length in 1..=bytes.len() {
            assert_eq!(read_list(encoding, &bytes, length).unwrap(), ["a", "b", "7"]);
            assert!(
                read_list(encoding, &bytes[..length - 1], 16).is_err(),
                "{encoding:?} {length}"
            );
        }
    }
    let empty = br#"{"metadata": {"resourceVersion": "7"}, "items": null}"#;
    assert_eq!(read_list(Encoding::Json, empty, 5).unwrap(), ["7"]);
}

#[test]
fn a_protobuf_watch_reads_alike_in_any_pieces() {
    let object = item(Encoding::Protobuf, "a");
    let event = [field(1, b"ADDED"), field(2, &field(1, &envelope(&object)))].concat();
    let bytes = [&u32::try_from(event.len()).unwrap().to_be_bytes()[..], &event].concat().repeat(2);
    for piece in 1..=bytes.len() {
        let frames = frames(&mut Framer::watch(Encoding::Protobuf), &bytes, piece).unwrap();
        let events = frames.into_iter().map(|frame| Encoding::Protobuf.watch_event(frame).unwrap());
        assert_eq!(events.collect::<Vec<_>>(), vec![("ADDED".into(), object.clone().into()); 2]);
    }
}

#[test]
fn an_endless_object_is_refused() {
    let error = frames(&mut Framer::watch(Encoding::Protobuf), &vec![0xff; 17 << 20], 1 << 20);
    assert!(error.unwrap_err().to_string().contains("larger than 16 MiB"));
}

#[test]
fn damaged_lists_read_alike_in_any_pieces() {
    for seed in 0..3000 {
        let rng = &mut Rng::with_seed(seed);
        let encoding = if rng.bool() { Encoding::Protobuf } else { Encoding::Json };
        let bytes = super::reading::damage(rng, list(encoding));
        let whole = read_list(encoding, &bytes, usize::MAX).ok();
        assert_eq!(read_list(encoding, &bytes, rng.usize(1..40)).ok(), whole, "seed {seed}");
    }
}
