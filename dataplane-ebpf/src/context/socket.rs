//! What a socket hook can see and change.

use core::{
    cell::UnsafeCell,
    ptr::{self, read_volatile, write_volatile},
};

use aya_ebpf::{
    bindings::{BPF_SK_STORAGE_GET_F_CREATE, bpf_sock},
    btf_maps::SkStorage,
    helpers::generated as helpers,
    programs::SockAddrContext,
};
use bytemuck::must_cast;
use weir_abi::{Address, family};

const ESTABLISHED: u32 = 1;

/// The context of a hook for addresses of `FAMILY`. Its fields are read one by one, with volatile
/// accesses, because the verifier rewrites each and knows no merged form.
#[derive(Clone, Copy)]
pub struct SocketCall<'a, const FAMILY: u8>(pub &'a SockAddrContext);

/// A socket that is more than a request or a TIME-WAIT stub.
#[derive(Clone, Copy)]
pub struct FullSocket<'a>(&'a UnsafeCell<bpf_sock>);

#[inline(always)]
fn read_address(words: &[u32; 4]) -> Address {
    // SAFETY: the pointers come from a reference.
    let word = |index: usize| unsafe { read_volatile(&raw const words[index]) };
    must_cast([word(0), word(1), word(2), word(3)])
}

impl<'a, const FAMILY: u8> SocketCall<'a, FAMILY> {
    /// One of `IPPROTO_*`, which go beyond a byte.
    #[inline(always)]
    pub fn protocol(self) -> u32 {
        // SAFETY: the context is valid while the program runs.
        unsafe { read_volatile(&raw const (*self.0.sock_addr).protocol) }
    }

    /// The source that a `sendmsg` names, or else that its socket is bound to. No other hook has it.
    #[inline(always)]
    pub fn message_source(self) -> Option<Address> {
        // SAFETY: the context is valid, and has the address field of its family.
        unsafe {
            let context = &*self.0.sock_addr;
            if FAMILY == family::IPV4 {
                let word = read_volatile(&raw const context.msg_src_ip4);
                (word != 0).then_some(Address::from_ipv4_word(word))
            } else {
                Some(read_address(&context.msg_src_ip6)).filter(|source| *source != Address::ANY)
            }
        }
    }

    /// Calls `visit` with the TCP socket that carries this MPTCP socket's first subflow.
    #[inline(always)]
    pub fn with_subflow(self, visit: impl FnOnce(FullSocket)) {
        const THIS_NETNS: u64 = u64::MAX;
        let ((peer, port), own) = (self.peer(), self.socket());
        let family = if peer.is_ipv4() { family::IPV4 } else { family::IPV6 };
        let Some(bound) = own.bound_address(family) else { return };
        let (from, to) = (peer.words(), bound.words());
        let ports = must_cast([port.to_be(), own.bound_port().to_be()]);
        let mut tuple = [from[0], from[1], from[2], from[3], to[0], to[1], to[2], to[3], ports];
        let look_up = |tuple: *mut u32, size| {
            // SAFETY: `tuple` has `size` bytes, laid out as a `bpf_sock_tuple`.
            unsafe {
                helpers::bpf_sk_lookup_tcp(
                    self.0.sock_addr.cast(),
                    tuple.cast(),
                    size,
                    THIS_NETNS,
                    0,
                )
            }
        };
        let found = if family == family::IPV4 {
            (tuple[0], tuple[1], tuple[2]) = (from[3], to[3], ports);
            look_up(tuple.as_mut_ptr(), 12)
        } else {
            look_up(tuple.as_mut_ptr(), 36)
        };
        // SAFETY: the helper gives null or a full socket, which is ours until it is released.
        unsafe {
            if let Some(subflow) = FullSocket::new(found) {
                visit(subflow);
                helpers::bpf_sk_release(found.cast());
            }
        }
    }

    /// The address that the call names, or is about to return.
    #[inline(always)]
    pub fn peer(self) -> (Address, u16) {
        // SAFETY: the context is valid, and has the address field of its family.
        unsafe {
            let context = &*self.0.sock_addr;
            let address = if FAMILY == family::IPV4 {
                Address::from_ipv4_word(read_volatile(&raw const context.user_ip4))
            } else {
                read_address(&context.user_ip6)
            };
            (address, u16::from_be(read_volatile(&raw const context.user_port) as u16))
        }
    }

    #[inline(always)]
    pub fn set_peer(self, address: Address, port: u16) {
        let (context, [a, b, c, d]) = (self.0.sock_addr, address.words());
        // SAFETY: as in `peer`.
        unsafe {
            if FAMILY == family::IPV4 {
                write_volatile(&raw mut (*context).user_ip4, d);
            } else {
                write_volatile(&raw mut (*context).user_ip6[0], a);
                write_volatile(&raw mut (*context).user_ip6[1], b);
                write_volatile(&raw mut (*context).user_ip6[2], c);
                write_volatile(&raw mut (*context).user_ip6[3], d);
            }
            write_volatile(&raw mut (*context).user_port, port.to_be().into());
        }
    }

    #[inline(always)]
    pub fn socket(self) -> FullSocket<'a> {
        // SAFETY: these hooks always have a full socket.
        FullSocket(unsafe { &*(*self.0.sock_addr).__bindgen_anon_1.sk.cast() })
    }

    #[inline(always)]
    pub fn cookie(self) -> u64 {
        // SAFETY: the helper takes this context.
        unsafe { helpers::bpf_get_socket_cookie(self.0.sock_addr.cast()) }
    }

    #[inline(always)]
    pub fn netns(self) -> u64 {
        // SAFETY: the helper takes this context.
        unsafe { helpers::bpf_get_netns_cookie(self.0.sock_addr.cast()) }
    }
}

impl FullSocket<'_> {
    /// # Safety
    /// `socket` is null, or a full socket that outlives the result.
    #[inline(always)]
    pub(super) unsafe fn new(socket: *mut bpf_sock) -> Option<Self> {
        // SAFETY: the caller's promise.
        unsafe { socket.cast::<UnsafeCell<bpf_sock>>().as_ref() }.map(Self)
    }

    /// The address of `family` that the socket is bound to.
    #[inline(always)]
    pub fn bound_address(self, family: u8) -> Option<Address> {
        // SAFETY: the socket is valid, and nothing writes to it through this reference.
        let socket = unsafe { &*self.0.get() };
        if family == family::IPV4 {
            // SAFETY: the pointer comes from a reference.
            let word = unsafe { read_volatile(&raw const socket.src_ip4) };
            (word != 0).then_some(Address::from_ipv4_word(word))
        } else {
            Some(read_address(&socket.src_ip6)).filter(|bound| *bound != Address::ANY)
        }
    }

    #[inline(always)]
    pub fn bound_port(self) -> u16 {
        // SAFETY: the socket is valid.
        unsafe { read_volatile(&raw const (*self.0.get()).src_port) as u16 }
    }

    #[inline(always)]
    pub fn is_connected(self) -> bool {
        // SAFETY: the socket is valid.
        unsafe { read_volatile(&raw const (*self.0.get()).state) == ESTABLISHED }
    }

    /// The socket's value in `map`; with `create`, a zeroed one if it had none.
    #[inline(always)]
    pub fn storage<'run, T>(self, map: &SkStorage<T>, create: bool) -> Option<&'run mut T> {
        let map = ptr::from_ref(map).cast_mut().cast();
        let flags = if create { BPF_SK_STORAGE_GET_F_CREATE.into() } else { 0 };
        // SAFETY: the helper gives null or a `T`, which lives as long as the socket.
        unsafe {
            let value =
                helpers::bpf_sk_storage_get(map, self.0.get().cast(), ptr::null_mut(), flags);
            value.cast::<T>().as_mut()
        }
    }
}
