//! Holds each program's call chains within a budget, counted as the verifier of Linux 6.1 counts.
//! That kernel allows 8 frames and 512 bytes; the rest is room for features to come.

use std::collections::{BTreeMap, BTreeSet};

use aya_obj::Object;
use aya_obj::generated::{BPF_PSEUDO_CALL, BPF_PSEUDO_FUNC, bpf_insn};

const MOST_FRAMES: usize = 5;
const MOST_BYTES: u32 = 320;
/// Each frame is rounded up to this, even an empty one.
const FRAME_STEP: u32 = 32;

const FRAME_POINTER: u8 = 10;
const CLASS: u8 = 0x07;
const LOAD: u8 = 0x01;
const STORE_IMMEDIATE: u8 = 0x02;
const STORE: u8 = 0x03;
const MOVE_REGISTER: u8 = 0xbf;
const ADD_IMMEDIATE: u8 = 0x07;
const CALL: u8 = 0x85;
const LOAD_WIDE: u8 = 0x18;

/// A program's functions, by their first instruction.
struct Functions(BTreeMap<usize, Function>);

struct Function {
    bytes: u32,
    callees: BTreeSet<usize>,
}

/// Where a call goes, or the callback that an instruction names.
fn callee(index: usize, instruction: bpf_insn) -> Option<usize> {
    let kind = (instruction.code, u32::from(instruction.src_reg()));
    matches!(kind, (CALL, BPF_PSEUDO_CALL) | (LOAD_WIDE, BPF_PSEUDO_FUNC))
        .then(|| (index + 1).checked_add_signed(instruction.imm as isize).unwrap())
}

/// The deepest place that the code reads, writes or takes the address of.
fn stack_depth(code: &[bpf_insn]) -> u32 {
    let (mut deepest, mut frame_copies) = (0, BTreeSet::new());
    for instruction in code {
        let (to, from) = (instruction.dst_reg(), instruction.src_reg());
        let offset = match (instruction.code, instruction.code & CLASS) {
            (MOVE_REGISTER, _) if from == FRAME_POINTER => {
                frame_copies.insert(to);
                0
            }
            (ADD_IMMEDIATE, _) if frame_copies.remove(&to) => instruction.imm,
            (_, LOAD) if from == FRAME_POINTER => instruction.off.into(),
            (_, STORE | STORE_IMMEDIATE) if to == FRAME_POINTER => instruction.off.into(),
            _ => 0,
        };
        deepest = offset.min(deepest);
    }
    deepest.unsigned_abs()
}

impl Functions {
    fn of(code: &[bpf_insn]) -> Self {
        let callees = |range: std::ops::Range<usize>| -> BTreeSet<usize> {
            range.filter_map(|index| callee(index, code[index])).collect()
        };
        let mut bounds = callees(0..code.len());
        bounds.extend([0, code.len()]);
        let ranges = bounds.iter().zip(bounds.iter().skip(1));
        let functions = ranges.map(|(&start, &end)| {
            let bytes = stack_depth(&code[start..end]).max(1).next_multiple_of(FRAME_STEP);
            (start, Function { bytes, callees: callees(start..end) })
        });
        Self(functions.collect())
    }

    /// The most frames of any chain from the function at `start`, and the frames of the largest.
    fn worst_chain(&self, start: usize) -> (usize, Vec<u32>) {
        let function = &self.0[&start];
        let chains = function.callees.iter().map(|&callee| self.worst_chain(callee));
        let (frames, sizes): (Vec<_>, Vec<_>) = chains.unzip();
        let largest = sizes.into_iter().max_by_key(|sizes| sizes.iter().sum::<u32>());
        let sizes = [function.bytes].into_iter().chain(largest.into_iter().flatten());
        (frames.into_iter().max().unwrap_or(0) + 1, sizes.collect())
    }
}

#[test]
fn every_program_keeps_to_the_stack_budget() {
    let bytes = std::fs::read(concat!(env!("OUT_DIR"), "/weir.bpf.o")).unwrap();
    let mut object = Object::parse(&bytes).unwrap();
    let sections = object.functions.keys().map(|(section, _)| *section).collect();
    object.relocate_calls(&sections).unwrap();

    let mut used = BTreeMap::new();
    for (name, program) in &object.programs {
        let code = &object.functions[&program.function_key()].instructions;
        used.insert(name.as_str(), Functions::of(code).worst_chain(0));
    }
    println!("frames and bytes: {used:?}");
    // The port search is a callback that calls on, so a reader that misses either sees less.
    assert!(used[weir_abi::names::program::INGRESS].0 >= 4, "{used:?}");
    used.retain(|_, (frames, sizes)| {
        *frames > MOST_FRAMES || sizes.iter().sum::<u32>() > MOST_BYTES
    });
    assert!(used.is_empty(), "over {MOST_FRAMES} frames or {MOST_BYTES} bytes: {used:?}");
}
