//! The released names that have moved to `compat` still mean what they did.

use weir_abi::{Flow, FlowKey, HINT_COUNT, Hint, Hints, Timeouts, digest, path, side};

#[test]
fn the_presence_filter_keeps_its_first_names_and_its_size() {
    let hint = Hint { confirmed: 1, pending: 0 };
    let first = |all: &Hints| all.hints[Hint::index(0)];
    assert_eq!((HINT_COUNT, size_of::<Hints>()), (1 << 19, 1 << 20));
    assert_eq!(first(bytemuck::from_bytes(&[1, 0].repeat(HINT_COUNT))), hint);
}

#[test]
fn paths_keep_their_numbers_and_their_sides() {
    let paths = [path::STACK, path::DIRECT, path::TURN, path::HAND_IN];
    assert_eq!(paths, [0, 1, 2, 3]);
    assert_eq!(paths.map(|path| Flow::peer_side(side::INGRESS, path)), [1, 0, 0, 1]);
    assert_eq!(paths.map(|path| Flow::peer_side(side::EGRESS, path)), [0, 0, 1, 1]);
}

#[test]
fn functions_keep_their_first_names() {
    let key = FlowKey { source_port: 1, destination_port: 2, ..FlowKey::default() };
    let (mut flow, reply) = (Flow::default(), key.reversed(side::EGRESS));
    flow.aim(&key, &reply);
    assert_eq!(flow.to.applied_to(&key), key.reversed(side::INGRESS));
    assert_eq!(digest::of_answer(key.digest()), reply.digest());
    assert_eq!(Timeouts { opening: 7, ..Timeouts::default() }.of(6, 0), 7);
}
