//! Debian packages: installed, or only unpacked where installing would disturb the machine.

use std::{
    fs,
    path::Path,
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
};

use anyhow::{Context, Result, ensure};

use crate::{
    paths,
    process::{Run, announce, as_root, command},
};

pub fn is_present() -> bool {
    paths::find_program("apt-get").is_some()
}

pub fn is_distribution(id: &str) -> bool {
    let release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    release.lines().any(|line| line.strip_prefix("ID=") == Some(id))
}

pub fn is_debian_12() -> bool {
    let release = fs::read_to_string("/etc/debian_version").unwrap_or_default();
    is_distribution("debian") && release.starts_with("12.")
}

pub fn bpftool_package() -> &'static str {
    if is_distribution("ubuntu") { "linux-tools-generic" } else { "bpftool" }
}

/// Updates the package lists, once in a run.
pub fn refresh() -> Result<()> {
    static DONE: AtomicBool = AtomicBool::new(false);
    if DONE.swap(true, Ordering::Relaxed) {
        return Ok(());
    }
    update(as_root(command("apt-get"))?);
    Ok(())
}

pub fn update(mut apt_get: Command) {
    // One unreachable third-party source fails the command, and spoils none of the other lists.
    if let Err(error) = apt_get.args(["update", "-qq"]).run() {
        eprintln!("warning: {error}");
    }
}

pub fn offers(package: &str) -> Result<bool> {
    if !is_present() {
        return Ok(false);
    }
    refresh()?;
    Ok(command("apt-get").args(["install", "--simulate", package]).read().is_ok())
}

fn require(packages: &str) -> Result<()> {
    ensure!(
        is_present(),
        "this system has no apt: install its equivalents of these Debian packages, and run the \
         command again: {packages}"
    );
    refresh()
}

pub fn install(packages: &[String]) -> Result<()> {
    if packages.is_empty() {
        return Ok(());
    }
    require(&packages.join(" "))?;
    announce(&format!("installing {}", packages.join(" ")));
    let mut install = command("apt-get");
    install
        .args(["install", "-y", "-qq", "--no-install-recommends", "--no-remove"])
        .args(["-o", "DPkg::Lock::Timeout=300"])
        .args(packages)
        .env("DEBIAN_FRONTEND", "noninteractive");
    as_root(install)?.run()
}

/// A package and those of its dependencies that are not installed.
pub fn with_missing_dependencies(package: &str) -> Result<Vec<String>> {
    require(package)?;
    let simulation = command("apt-get")
        .args(["install", "--simulate", "--no-install-recommends", package])
        .read()?;
    let names = simulation.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
    Ok(names.map(str::to_owned).collect())
}

/// The package that a metapackage stands for.
pub fn first_dependency(package: &str) -> Result<String> {
    require(package)?;
    first_dependency_by(command("apt-cache"), package)
}

pub fn first_dependency_by(mut apt_cache: Command, package: &str) -> Result<String> {
    let listing = apt_cache.args(["depends", package]).env("LC_ALL", "C").read()?;
    let found = listing.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
    found.map(str::to_owned).with_context(|| format!("apt knows no package {package}"))
}

/// Unpacks packages into a folder. No service starts, and nothing is replaced.
pub fn unpack(packages: &[impl AsRef<str>], folder: &Path) -> Result<()> {
    let packages: Vec<_> = packages.iter().map(AsRef::as_ref).collect();
    require(&packages.join(" "))?;
    let archives = folder.join("archives");
    paths::fresh_directory(&archives)?;
    command("apt-get").arg("download").args(packages).current_dir(&archives).read()?;
    for archive in paths::list(&archives)? {
        extract(&archive, folder)?;
    }
    Ok(fs::remove_dir_all(archives)?)
}

pub fn extract(archive: &Path, folder: &Path) -> Result<()> {
    command("dpkg-deb").arg("--extract").args([archive, folder]).run()
}
