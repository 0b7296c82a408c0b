//! Where the programs under test are.

use std::env;
use std::path::{self, PathBuf};

/// `$WEIR_BIN`, or the `weir` that was built with the running program.
pub fn weir() -> PathBuf {
    let path = env::var_os("WEIR_BIN").map_or_else(|| beside_this_program("weir"), PathBuf::from);
    existing(&path, "run `cargo build`, or set WEIR_BIN")
}

/// `$WEIR_RELEASED`, or the last release as `cargo xtask setup` builds it.
pub fn released() -> PathBuf {
    match env::var_os("WEIR_RELEASED") {
        Some(path) => existing(path.as_ref(), "give WEIR_RELEASED as an absolute path"),
        None => installed("weir-released"),
    }
}

/// The `weir-lab` that was built with the running program.
pub fn weir_lab() -> PathBuf {
    existing(&beside_this_program("weir-lab"), "run `cargo build`")
}

/// The `kubectl-weir` that was built with the running program.
pub fn plugin() -> PathBuf {
    existing(&beside_this_program("kubectl-weir"), "run `cargo build`")
}

fn beside_this_program(name: &str) -> PathBuf {
    let program = env::current_exe().expect("the running program has a path");
    let profile = program.ancestors().skip(1).find(|dir| !dir.ends_with("deps"));
    profile.expect("the running program is in a folder").join(name)
}

/// A program that `cargo xtask setup` installs, such as `etcd` or `kube-proxy`.
pub fn installed(name: &str) -> PathBuf {
    let tools = env::var_os("WEIR_TOOLS").map_or_else(
        || env::home_dir().expect("HOME is set").join(".cache/weir/tools"),
        PathBuf::from,
    );
    existing(&tools.join("bin").join(name), "run `cargo xtask setup`, or set WEIR_TOOLS")
}

fn existing(path: &path::Path, remedy: &str) -> PathBuf {
    assert!(path.is_file(), "{} is missing: {remedy}", path.display());
    path::absolute(path).expect("the working directory exists")
}

/// Whether the running kernel is this release or a later one.
pub fn linux_is_at_least(major: u32, minor: u32) -> bool {
    let name = nix::sys::utsname::uname().expect("the kernel has a name");
    let release = name.release().to_string_lossy();
    let numbers = release.split(['.', '-']).map_while(|part| part.parse::<u32>().ok());
    numbers.take(2).ge([major, minor])
}
