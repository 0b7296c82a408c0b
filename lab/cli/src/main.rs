//! What `cargo xtask` runs as root in the lab. The tools share one program, so that the agent's
//! library is linked once.

use clap::Parser;

#[derive(Parser)]
#[command(name = "weir-lab", bin_name = "cargo xtask")]
enum Command {
    /// Show weir at work on two nodes made of network namespaces
    Demo(weir_demo::Options),
    /// Compare weir's behaviour with kube-proxy's on generated Services
    Compare(weir_compare::Options),
    /// Measure weir beside kube-proxy
    Bench(weir_bench::Options),
    /// Inject faults under load
    Soak(weir_soak::Options),
    /// Drive the programs with damaged packets
    Fuzz(weir_rig::fuzz::Args),
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Demo(options) => weir_demo::run(&options),
        Command::Compare(options) => weir_compare::run(&options),
        Command::Bench(options) => weir_bench::run(&options),
        Command::Soak(options) => weir_soak::run(&options),
        Command::Fuzz(args) => weir_rig::fuzz::main(&args),
    }
}
