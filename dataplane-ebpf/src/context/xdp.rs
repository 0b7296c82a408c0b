//! Safe forms of an XDP frame's helpers.

use core::{ffi::c_void, mem::offset_of, ptr};

use aya_ebpf::{bindings::xdp_md, helpers::generated as helpers, programs::XdpContext};
use bytemuck::Pod;

use super::skb::bounded;
use crate::packet::frame::Context;

impl Context for &XdpContext {
    const DATA: usize = offset_of!(xdp_md, data);
    const DATA_END: usize = offset_of!(xdp_md, data_end);

    #[inline(always)]
    fn context(self) -> *mut c_void {
        self.ctx.cast()
    }
}

pub trait XdpFrame {
    /// Fills the first `length` bytes of `into`.
    fn load_part<T: Pod>(&self, offset: u32, into: &mut T, length: usize) -> Option<()>;

    /// Writes the first `length` bytes of `from`.
    fn store_part<T: Pod>(&self, offset: u32, from: &T, length: usize) -> Option<()>;

    fn prepend(&self, length: u32) -> Option<()>;
}

impl XdpFrame for XdpContext {
    #[inline(always)]
    fn load_part<T: Pod>(&self, offset: u32, into: &mut T, length: usize) -> Option<()> {
        let (into, length) = (ptr::from_mut(into).cast(), bounded::<T>(length)?);
        // SAFETY: `into` has `length` bytes, and any bytes are a valid `T`.
        (unsafe { helpers::bpf_xdp_load_bytes(self.ctx, offset, into, length) } == 0).then_some(())
    }

    #[inline(always)]
    fn store_part<T: Pod>(&self, offset: u32, from: &T, length: usize) -> Option<()> {
        let (from, length) = (ptr::from_ref(from).cast_mut().cast(), bounded::<T>(length)?);
        // SAFETY: `from` has `length` bytes, which the helper only reads.
        (unsafe { helpers::bpf_xdp_store_bytes(self.ctx, offset, from, length) } == 0).then_some(())
    }

    #[inline(always)]
    fn prepend(&self, length: u32) -> Option<()> {
        // SAFETY: the context is valid, and the kernel checks the number.
        (unsafe { helpers::bpf_xdp_adjust_head(self.ctx, -length.cast_signed()) } == 0)
            .then_some(())
    }
}
