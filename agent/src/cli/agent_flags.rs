//! Lets the commands that take the agent's flags go by those of the agent on this node.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, FromArgMatches};

use crate::config::Flags;
use crate::dataplane::agent_state;

/// These only say where the node is, as this process sees it.
const PLACES: [&str; 2] = ["pin_dir", "cgroup_root"];

/// The flags to put before a command's own. There are none if it was given any of the agent's, or if
/// the files that they name cannot be read from here.
pub(super) fn inherited(given: &ArgMatches) -> Option<Vec<OsString>> {
    let agent = Flags::augment_args(Command::new("weir").no_binary_name(true));
    let mut ids = agent.get_arguments().map(|arg| arg.get_id().as_str());
    if ids
        .any(|id| !PLACES.contains(&id) && given.value_source(id) == Some(ValueSource::CommandLine))
    {
        return None;
    }
    let pin_dir: &PathBuf = given.get_one("pin_dir")?;
    let state = agent_state::read(pin_dir).ok()?;
    let mut flags = agent_state::flags(&state);
    // The agent may have had its name from its environment.
    flags.extend(["--hostname-override".into(), agent_state::node(&state)?.into()]);
    flags.extend(["--pin-dir".into(), pin_dir.into()]);
    // A flag would beat this process's own environment.
    for arg in agent.get_arguments() {
        if let (Some(name), Some(value)) = (arg.get_long(), arg.get_env().and_then(env::var_os)) {
            flags.extend([format!("--{name}").into(), value]);
        }
    }
    let parsed = Flags::from_arg_matches(&agent.clone().try_get_matches_from(&flags).ok()?).ok()?;
    let settings = parsed.load().ok()?.settings;
    settings.manifests.as_ref().is_none_or(|path| path.exists()).then_some(flags)
}
