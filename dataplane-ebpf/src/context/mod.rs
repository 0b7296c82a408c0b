//! What the kernel hands to each kind of hook, in safe forms.

mod skb;
mod socket;
mod tc;
mod xdp;

pub use self::{
    skb::{Bypass, Skb},
    socket::{FullSocket, SocketCall},
    tc::Hook,
    xdp::XdpFrame,
};
