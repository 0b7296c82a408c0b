//! How messages lie in a datagram.

use std::ffi::CStr;

use netlink_bindings::builtin::Nlmsghdr;
use netlink_bindings::utils::nla_align_up;

/// The `NLM_F_*` flags, at the width of a header's field.
pub mod flag {
    pub const REQUEST: u16 = 0x1;
    pub const ACKNOWLEDGE: u16 = 0x4;
    pub const DUMP_INTERRUPTED: u16 = 0x10;
    pub const REPLACE: u16 = 0x100;
    /// `NLM_F_ACK_TLVS`.
    pub const EXPLAINED: u16 = 0x200;
    pub const DUMP: u16 = 0x300;
}

#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub kind: u16,
    pub flags: u16,
    pub sequence: u32,
    /// The family's header and the attributes.
    pub payload: &'a [u8],
}

impl<'a> Message<'a> {
    pub(super) fn all_in(mut datagram: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let header = Nlmsghdr::new_from_array(*datagram.first_chunk()?);
            let length = header.len as usize;
            let payload = datagram.get(Nlmsghdr::len()..length)?;
            datagram = datagram.get(nla_align_up(length)..).unwrap_or_default();
            Some(Self { kind: header.r#type, flags: header.flags, sequence: header.seq, payload })
        })
    }

    pub(super) fn append_to(self, datagram: &mut Vec<u8>) {
        let Self { kind, flags, sequence, payload } = self;
        let len = u32::try_from(Nlmsghdr::len() + payload.len()).expect("requests are short");
        datagram.extend(Nlmsghdr { len, r#type: kind, flags, seq: sequence, pid: 0 }.as_slice());
        datagram.extend(payload);
        netlink_bindings::utils::align(datagram);
    }
}

/// The kernel's names are bytes, and need not be UTF-8.
pub fn text(name: &CStr) -> String {
    name.to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn reads_what_it_writes(payloads in prop::collection::vec(any::<Vec<u8>>(), 0..5)) {
            let mut datagram = Vec::new();
            for payload in &payloads {
                Message { kind: 16, flags: 0, sequence: 1, payload }.append_to(&mut datagram);
            }
            let read: Vec<_> = Message::all_in(&datagram).map(|it| it.payload.to_vec()).collect();
            prop_assert_eq!(read, payloads);
        }

        #[test]
        fn any_bytes_come_to_an_end(bytes in prop::collection::vec(prop_oneof![Just(0_u8), 0..40_u8], 0..200)) {
            prop_assert!(Message::all_in(&bytes).count() <= bytes.len() / 16);
        }
    }
}
