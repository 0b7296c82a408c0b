//! The one way to a packet's bytes.

use core::{arch::asm, ffi::c_void, ptr};

use bytemuck::{Pod, must_cast};
use weir_abi::Address;

/// The verifier needs a bound on offsets. The parser passes a packet whose headers reach further.
pub const LAST_OFFSET: usize = 0x7ff;

/// A packet's bytes.
pub trait Frame: Copy {
    /// `N` bytes at `offset`, if the packet has them. Any helper that changes the packet voids them.
    fn header<const N: usize>(self, offset: usize) -> Option<Header<N>>;
}

/// A packet as one kind of hook sees it.
pub trait Context: Copy {
    /// Where the context keeps the start and the end of the bytes that can be reached directly.
    const DATA: usize;
    const DATA_END: usize;

    fn context(self) -> *mut c_void;

    #[inline(always)]
    fn bounds(self) -> Bounds {
        let (start, end);
        // SAFETY: reads two fields of the context, which the verifier turns into pointers.
        unsafe {
            asm!(
                "{start} = *(u32 *)({context} + {data})",
                "{end} = *(u32 *)({context} + {data_end})",
                start = out(reg) start,
                end = out(reg) end,
                context = in(reg) self.context(),
                data = const Self::DATA,
                data_end = const Self::DATA_END,
                options(nostack, readonly),
            );
        }
        Bounds { start, end }
    }
}

/// The cheaper frame, for offsets that are constants. It is void when its headers are.
#[derive(Clone, Copy)]
pub struct Bounds {
    start: *mut u8,
    end: *mut u8,
}

impl Frame for Bounds {
    #[inline(always)]
    fn header<const N: usize>(self, offset: usize) -> Option<Header<N>> {
        (self.start.wrapping_add(offset + N) <= self.end)
            .then(|| Header(self.start.wrapping_add(offset)))
    }
}

impl<C: Context> Frame for C {
    #[inline(always)]
    fn header<const N: usize>(self, offset: usize) -> Option<Header<N>> {
        let start: *mut u8;
        // SAFETY: reads two fields of the context. It is assembly because the verifier knows only
        // this form of the check, and the compiler would rearrange it.
        unsafe {
            asm!(
                "{start} = *(u32 *)({context} + {data})",
                "{end} = *(u32 *)({context} + {data_end})",
                "{offset} &= {last}",
                "{start} += {offset}",
                "{offset} = {start}",
                "{offset} += {length}",
                "if {offset} <= {end} goto +1",
                "{start} = 0",
                start = out(reg) start,
                end = out(reg) _,
                offset = inout(reg) offset => _,
                context = in(reg) self.context(),
                data = const Self::DATA,
                data_end = const Self::DATA_END,
                last = const LAST_OFFSET,
                length = const N,
                options(nostack, readonly),
            );
        }
        (!start.is_null()).then_some(Header(start))
    }
}

/// Bytes of a packet that are known to be there.
///
/// Fields are read and written whole, in network order. Header structs would do that a byte at a
/// time, since nothing in a packet is aligned; the machines that weir runs on do not mind.
#[derive(Clone, Copy)]
pub struct Header<const N: usize>(*mut u8);

impl<const N: usize> Header<N> {
    #[inline(always)]
    pub fn get<T: Pod, const AT: usize>(self) -> T {
        const { assert!(AT + size_of::<T>() <= N) };
        // SAFETY: within the checked bytes; BPF defines unaligned access to packets.
        unsafe { ptr::read_volatile(self.0.add(AT).cast()) }
    }

    #[inline(always)]
    pub fn set<T: Pod, const AT: usize>(self, value: T) {
        const { assert!(AT + size_of::<T>() <= N) };
        // SAFETY: as in `get`.
        unsafe { ptr::write_volatile(self.0.add(AT).cast(), value) }
    }

    /// A 16-bit field, in host order.
    #[inline(always)]
    pub fn number<const AT: usize>(self) -> u16 {
        u16::from_be(self.get::<u16, AT>())
    }
}

/// An IPv6 header.
impl Header<40> {
    #[inline(always)]
    pub fn source(self) -> Address {
        must_cast([self.get::<u64, 8>(), self.get::<u64, 16>()])
    }

    #[inline(always)]
    pub fn destination(self) -> Address {
        must_cast([self.get::<u64, 24>(), self.get::<u64, 32>()])
    }

    #[inline(always)]
    pub fn set_addresses(self, source: &Address, destination: &Address) {
        self.set::<u64, 8>(source.halves()[0]);
        self.set::<u64, 16>(source.halves()[1]);
        self.set::<u64, 24>(destination.halves()[0]);
        self.set::<u64, 32>(destination.halves()[1]);
    }
}
