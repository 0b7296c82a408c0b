use core::{ffi::c_void, mem::offset_of};

use aya_ebpf::{bindings::xdp_md, programs::XdpContext};

use crate::packet::frame::Context;

impl Context for &XdpContext {
    const DATA: usize = offset_of!(xdp_md, data);
    const DATA_END: usize = offset_of!(xdp_md, data_end);

    #[inline(always)]
    fn context(self) -> *mut c_void {
        self.ctx.cast()
    }
}
