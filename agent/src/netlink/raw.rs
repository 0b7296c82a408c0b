//! A request for which the bindings have no operation, such as those of IPVS, ipset and xfrm.

use netlink_bindings::traits::{NetlinkRequest, Protocol};
use netlink_bindings::utils::{IterableChunks, NLA_F_NESTED, align, push_header};

pub struct Raw {
    protocol: Protocol,
    flags: u16,
    payload: Vec<u8>,
}

impl Raw {
    /// `protocol` is one of `NETLINK_*`.
    pub fn new(protocol: i32, kind: u16, flags: u16, header: &[u8]) -> Self {
        let protonum = u16::try_from(protocol).expect("netlink has 32 protocols");
        let mut payload = header.to_vec();
        align(&mut payload);
        Self { protocol: Protocol::Raw { protonum, request_type: kind }, flags, payload }
    }

    /// A command in version 1 of a generic netlink family.
    pub fn generic(family: &'static [u8], command: u8, flags: u16) -> Self {
        Self { protocol: Protocol::Generic(family), flags, payload: vec![command, 1, 0, 0] }
    }

    /// Lets requests of several types stand in one list.
    pub fn of(request: &impl NetlinkRequest) -> Self {
        let payload = request.payload().to_vec();
        Self { protocol: request.protocol(), flags: request.flags(), payload }
    }

    pub fn attribute(mut self, kind: u16, value: &[u8]) -> Self {
        let length = u16::try_from(value.len()).expect("attributes are short");
        push_header(&mut self.payload, kind, length);
        self.payload.extend(value);
        align(&mut self.payload);
        self
    }

    pub fn nested(self, kind: u16, fill: impl FnOnce(Self) -> Self) -> Self {
        let inner = fill(Self { payload: Vec::new(), ..self });
        self.attribute(kind | NLA_F_NESTED, &inner.payload)
    }

    /// Repeats those of `kinds` that are among `attributes`.
    pub fn copy(self, attributes: &[u8], kinds: &[u16]) -> Self {
        let wanted = IterableChunks::new(attributes).filter(|(it, _)| kinds.contains(&it.r#type));
        wanted.fold(self, |request, (header, value)| request.attribute(header.r#type, value))
    }
}

impl NetlinkRequest for Raw {
    type ReplyType<'buf> = &'buf [u8];

    fn protocol(&self) -> Protocol {
        self.protocol
    }

    fn flags(&self) -> u16 {
        self.flags
    }

    fn payload(&self) -> &[u8] {
        &self.payload
    }

    fn decode_reply(payload: &[u8]) -> &[u8] {
        payload
    }
}
