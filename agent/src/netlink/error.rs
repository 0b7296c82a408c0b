//! The kernel's refusal of a request, with its explanation if it gives one.

use std::io;

use netlink_bindings::builtin::{NlmsgerrAttrs, Nlmsghdr};

use super::message::{Message, flag, text};

#[derive(Debug, thiserror::Error)]
#[error("{}: {explanation}", io::Error::from_raw_os_error(*.errno))]
struct Explained {
    errno: i32,
    explanation: String,
}

/// Use it in place of [`io::Error::raw_os_error`], which knows nothing of an explained error.
pub fn errno(error: &io::Error) -> Option<i32> {
    let explained = error.get_ref().and_then(|inner| inner.downcast_ref::<Explained>());
    explained.map(|explained| explained.errno).or(error.raw_os_error())
}

/// What an acknowledgement, or the end of a dump, says.
pub(super) fn outcome(message: Message<'_>) -> io::Result<()> {
    let Some((code, mut rest)) = message.payload.split_first_chunk() else { return Ok(()) };
    let errno = i32::from_ne_bytes(*code).saturating_neg();
    if errno <= 0 {
        return Ok(());
    }
    if i32::from(message.kind) == libc::NLMSG_ERROR {
        // With `NETLINK_CAP_ACK` it quotes only the request's header.
        rest = rest.get(Nlmsghdr::len()..).unwrap_or_default();
    }
    let bare = io::Error::from_raw_os_error(errno);
    Err(match NlmsgerrAttrs::new(rest).get_msg() {
        Ok(explanation) if message.flags & flag::EXPLAINED != 0 => {
            io::Error::new(bare.kind(), Explained { errno, explanation: text(explanation) })
        }
        _ => bare,
    })
}
