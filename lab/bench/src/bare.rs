//! The limits: the least that a program can do, assembled by hand.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use bytemuck::Pod;

const XDP_PASS: i32 = 2;
const BPF_XDP: u32 = 37;

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Hook {
    Tc,
    Xdp,
}

fn instruction(code: u8, destination: u8, source: u8, offset: i16, constant: i32) -> [u8; 8] {
    let mut bytes = [code, source << 4 | destination, 0, 0, 0, 0, 0, 0];
    bytes[2..4].copy_from_slice(&offset.to_le_bytes());
    bytes[4..].copy_from_slice(&constant.to_le_bytes());
    bytes
}

const SET: u8 = 0xb7;
const EXIT: u8 = 0x95;

/// An XDP program that passes everything.
pub fn empty() -> OwnedFd {
    load(Hook::Xdp, &[instruction(SET, 0, 0, 0, XDP_PASS), instruction(EXIT, 0, 0, 0, 0)])
}

/// Sends the IPv4 frames that arrive on device `from` out of `to`, with a new destination link
/// address. It stays attached for as long as the result lives.
pub fn redirect(hook: Hook, from: u32, to: u32, [head @ .., fifth, sixth]: [u8; 6]) -> OwnedFd {
    const LOAD_32: u8 = 0x61;
    const LOAD_16: u8 = 0x69;
    const STORE_32: u8 = 0x62;
    const STORE_16: u8 = 0x6a;
    const COPY: u8 = 0xbf;
    const ADD: u8 = 0x07;
    const SKIP_IF_ABOVE: u8 = 0x2d;
    const SKIP_UNLESS: u8 = 0x55;
    const CALL: u8 = 0x85;
    const BPF_REDIRECT: i32 = 23;
    const BPF_LINK_CREATE: i32 = 28;
    const BPF_TCX_INGRESS: u32 = 46;
    // Where the context keeps `data`, which `data_end` follows.
    let (data, pass, attach_type) = match hook {
        Hook::Tc => (76, -1, BPF_TCX_INGRESS),
        Hook::Xdp => (0, XDP_PASS, BPF_XDP),
    };
    let program = load(
        hook,
        &[
            instruction(SET, 0, 0, 0, pass),
            instruction(LOAD_32, 2, 1, data, 0),
            instruction(LOAD_32, 3, 1, data + 4, 0),
            instruction(COPY, 4, 2, 0, 0),
            instruction(ADD, 4, 0, 0, libc::ETH_HLEN),
            instruction(SKIP_IF_ABOVE, 4, 3, 7, 0),
            instruction(LOAD_16, 4, 2, 12, 0),
            instruction(SKIP_UNLESS, 4, 0, 5, 0x0800_u16.to_be().into()),
            instruction(STORE_32, 2, 0, 0, i32::from_le_bytes(head)),
            instruction(STORE_16, 2, 0, 4, u16::from_le_bytes([fifth, sixth]).into()),
            instruction(SET, 1, 0, 0, to.cast_signed()),
            instruction(SET, 2, 0, 0, 0),
            instruction(CALL, 0, 0, 0, BPF_REDIRECT),
            instruction(EXIT, 0, 0, 0, 0),
        ],
    );
    bpf(BPF_LINK_CREATE, &[program.as_raw_fd().cast_unsigned(), from, attach_type])
        .expect("the bare redirect attaches, which at tc takes Linux 6.6")
}

fn load(hook: Hook, instructions: &[[u8; 8]]) -> OwnedFd {
    const BPF_PROG_LOAD: i32 = 5;
    let (kind, attach_type) = if hook == Hook::Xdp { (6, BPF_XDP) } else { (3, 0) };
    // The start of `union bpf_attr`, two 32-bit fields to a word.
    let mut attributes = [0_u64; 9];
    attributes[0] = kind | (instructions.len() as u64) << 32;
    attributes[1] = instructions.as_ptr() as u64;
    attributes[2] = c"Dual MIT/GPL".as_ptr() as u64;
    attributes[8] = u64::from(attach_type) << 32;
    bpf(BPF_PROG_LOAD, &attributes).expect("the verifier accepts the program")
}

/// For the commands that only read their attributes, and return a descriptor.
fn bpf<T: Pod>(command: i32, attributes: &T) -> io::Result<OwnedFd> {
    // SAFETY: the kernel only reads, and checks each address that it is given.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, &raw const *attributes, size_of::<T>()) };
    let descriptor = i32::try_from(result).ok().filter(|&descriptor| descriptor >= 0);
    let descriptor = descriptor.ok_or_else(io::Error::last_os_error)?;
    // SAFETY: the kernel has just made the descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}
