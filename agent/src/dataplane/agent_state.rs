//! What the agent says of itself in `weir_agent`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result};
use bytemuck::Zeroable;
use weir_abi::diagnosis::AgentState;
use weir_abi::names;

use super::Maps;

/// With every gauge at zero.
pub fn new(node: &str, flags: &[OsString]) -> AgentState {
    let mut state = AgentState::zeroed();
    fill(&mut state.node, node.as_bytes());
    let words = flags.iter().flat_map(|word| word.as_bytes().iter().copied().chain([0]));
    fill(&mut state.flags, &words.collect::<Vec<_>>());
    state
}

/// A part of the text would mislead, so one that does not fit is left out.
fn fill(field: &mut [u8], text: &[u8]) {
    if let Some(start) = field.get_mut(..text.len()) {
        start.copy_from_slice(text);
    }
}

/// The last agent's, which may have ended.
pub fn read(pin_dir: &Path) -> Result<AgentState> {
    Maps::open_other(pin_dir, names::AGENT)?.only().context("cannot read weir_agent")
}

/// `None` if no agent has written its state yet.
pub fn node(state: &AgentState) -> Option<String> {
    let name = String::from_utf8_lossy(&state.node).trim_end_matches('\0').to_owned();
    (!name.is_empty()).then_some(name)
}

pub fn flags(state: &AgentState) -> Vec<OsString> {
    let length = state.flags.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
    let words = state.flags[..length].split(|byte| *byte == 0).filter(|_| length != 0);
    words.map(|word| OsStr::from_bytes(word).into()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_line_is_kept_whole_or_not_at_all() {
        let words = ["--config", "", "--xdp=eth*"].map(OsString::from);
        let state = new("n1", &words);
        assert_eq!((node(&state).as_deref(), flags(&state)), (Some("n1"), words.to_vec()));
        let state = new("", &["--v=2".into(), "x".repeat(4000).into()]);
        assert_eq!((node(&state), flags(&state)), (None, Vec::new()));
    }
}
