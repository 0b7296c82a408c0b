//! `BPF_PROG_TEST_RUN`.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

const BPF_PROG_TEST_RUN: libc::c_int = 10;
/// `struct __sk_buff` in words, up to and including `gso_size`.
const CONTEXT_WORDS: usize = 45;
const IFINDEX: usize = 10;
const GSO_SIZE: usize = 44;
const CHECKSUM_COMPLETE: u32 = 1 << 2;

#[repr(C)]
#[derive(Default)]
struct Attributes {
    program: libc::c_int,
    verdict: i32,
    input_length: u32,
    output_length: u32,
    input: u64,
    output: u64,
    repeat: u32,
    nanoseconds: u32,
    context_length: u32,
    context_output_length: u32,
    context: u64,
    context_output: u64,
    flags: u32,
    cpu: u32,
}

pub struct Run {
    pub verdict: i32,
    pub frame: Vec<u8>,
    pub duration: Duration,
}

/// What a tc program is told beside the frame.
#[derive(Clone, Copy)]
pub struct Context {
    pub ifindex: u32,
    pub segment_size: u32,
    /// The packet comes with a NIC's sum, and the run fails unless that is true afterwards.
    pub summed: bool,
}

/// `None` if the frame is too short for the kernel.
pub fn once(program: impl AsFd, frame: &[u8], context: Option<Context>) -> Option<Run> {
    let mut output = vec![0_u8; frame.len() + 2048];
    let mut words = [0_u32; CONTEXT_WORDS];
    let mut attributes = Attributes {
        program: program.as_fd().as_raw_fd(),
        input_length: frame.len().try_into().unwrap(),
        output_length: output.len().try_into().unwrap(),
        input: frame.as_ptr() as u64,
        output: output.as_mut_ptr() as u64,
        ..Attributes::default()
    };
    if let Some(context) = context {
        (words[IFINDEX], words[GSO_SIZE]) = (context.ifindex, context.segment_size);
        attributes.flags = if context.summed { CHECKSUM_COMPLETE } else { 0 };
        attributes.context_length = size_of_val(&words).try_into().unwrap();
        attributes.context = words.as_ptr() as u64;
    }
    // SAFETY: each pointer in `attributes` is to a live buffer of the length given beside it.
    let result = unsafe {
        libc::syscall(
            libc::SYS_bpf,
            BPF_PROG_TEST_RUN,
            &raw mut attributes,
            size_of::<Attributes>(),
        )
    };
    if result != 0 {
        let error = io::Error::last_os_error();
        assert_eq!(error.kind(), io::ErrorKind::InvalidInput, "the test run failed: {error}");
        return None;
    }
    output.truncate(attributes.output_length as usize);
    let duration = Duration::from_nanos(attributes.nanoseconds.into());
    Some(Run { verdict: attributes.verdict, frame: output, duration })
}
