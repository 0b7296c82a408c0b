//! Whether established flows may skip the stack, by `--offload` and the node's rules.

use weir_abi::Config;

use crate::config::Offload;
use crate::host::plain::Verdict;

pub(super) fn record(config: &mut Config, mode: Offload) {
    config.set_offload_mode(mode as u8);
}

pub fn mode(config: &Config) -> Offload {
    [Offload::On, Offload::Off]
        .into_iter()
        .find(|mode| *mode as u8 == config.offload_mode())
        .unwrap_or_default()
}

/// What holds the offload back on the whole node.
pub fn obstacles<'a>(config: &Config, verdict: &'a Verdict) -> Vec<&'a str> {
    let mut obstacles: Vec<_> = verdict.unrepeatable.iter().map(String::as_str).collect();
    match mode(config) {
        Offload::Auto => {
            obstacles.extend((config.forward_direct == 0).then_some("--forward=stack is set"));
            obstacles.extend(verdict.per_packet.iter().chain(&verdict.unread).map(String::as_str));
        }
        Offload::On => {}
        Offload::Off => obstacles = vec!["--offload=off is set"],
    }
    obstacles
}
