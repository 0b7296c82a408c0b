//! The settings that came after [`Settings`](super::Settings), which is released as an exhaustive
//! type.

use clap::ValueEnum;

#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub(crate) struct Additions {
    /// Whether established flows skip the kernel's stack
    #[arg(long, value_name = "WHEN", value_enum, default_value_t)]
    pub offload: Offload,
}

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, ValueEnum)]
pub(crate) enum Offload {
    /// Unless a firewall rule judges each packet, or --forward=stack is set
    #[default]
    Auto,
    /// Even then
    On,
    /// Never
    Off,
}
