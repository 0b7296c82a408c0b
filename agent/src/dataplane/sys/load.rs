//! Loading types and programs.

use std::ffi::CStr;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use aya_obj::Function;
use aya_obj::generated::bpf_cmd;
use bytemuck::{Pod, Zeroable};

use super::{bpf_fd, count, info, input, number, object_name, output};

/// With a `log` that is not empty, the kernel explains itself there.
pub fn btf(types: &[u8], log: &mut [u8]) -> io::Result<OwnedFd> {
    #[repr(C)]
    #[derive(Clone, Copy, Pod, Zeroable)]
    struct Attr {
        types: u64,
        log: u64,
        types_size: u32,
        log_size: u32,
        log_level: u32,
        padding: u32,
    }
    let mut attr = Attr {
        types: input(types),
        types_size: count(types.len()),
        log_size: count(log.len()),
        log_level: u32::from(!log.is_empty()),
        log: output(log),
        padding: 0,
    };
    // SAFETY: both buffers are valid for the sizes given.
    unsafe { bpf_fd(bpf_cmd::BPF_BTF_LOAD, &mut attr) }
}

/// A program, relocated and ready for the verifier.
#[derive(Clone)]
pub struct Code {
    pub function: Function,
    pub program_type: u32,
    pub attach_type: u32,
    pub flags: u32,
}

/// With a `log` that is not empty, the verifier explains itself there.
pub fn program(
    code: &Code,
    license: &CStr,
    btf: BorrowedFd<'_>,
    log: &mut [u8],
) -> io::Result<OwnedFd> {
    #[repr(C)]
    #[derive(Clone, Copy, Pod, Zeroable)]
    struct Attr {
        program_type: u32,
        instruction_count: u32,
        instructions: u64,
        license: u64,
        log_level: u32,
        log_size: u32,
        log: u64,
        kernel_version: u32,
        flags: u32,
        name: [u8; 16],
        ifindex: u32,
        attach_type: u32,
        btf: u32,
        function_size: u32,
        functions: u64,
        function_count: u32,
        line_size: u32,
        lines: u64,
        line_count: u32,
        padding: u32,
    }
    let function = &code.function;
    let (functions, lines) = (&function.func_info.func_info, &function.line_info.line_info);
    let mut attr = Attr {
        program_type: code.program_type,
        instruction_count: count(function.instructions.len()),
        instructions: input(&function.instructions),
        license: input(license.to_bytes_with_nul()),
        log_level: u32::from(!log.is_empty()),
        log_size: count(log.len()),
        log: output(log),
        flags: code.flags,
        name: object_name(&function.name),
        attach_type: code.attach_type,
        btf: number(btf),
        function_size: count(functions.first().map_or(0, size_of_val)),
        functions: input(functions),
        function_count: count(functions.len()),
        line_size: count(lines.first().map_or(0, size_of_val)),
        lines: input(lines),
        line_count: count(lines.len()),
        ..Attr::zeroed()
    };
    loop {
        // SAFETY: each buffer is valid for its count and size, and the licence is terminated.
        match unsafe { bpf_fd(bpf_cmd::BPF_PROG_LOAD, &mut attr) } {
            // The verifier gives up when a signal is pending.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            result => return result,
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ProgramInfo {
    program_type: u32,
    pub id: u32,
    skipped: [u64; 26],
    pub verified_instructions: u32,
    padding: u32,
}

const _: () = assert!(
    std::mem::offset_of!(ProgramInfo, verified_instructions)
        == std::mem::offset_of!(aya_obj::generated::bpf_prog_info, verified_insns)
);

pub fn program_info(program: BorrowedFd<'_>) -> io::Result<ProgramInfo> {
    info(program)
}
