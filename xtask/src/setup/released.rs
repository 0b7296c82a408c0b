//! The last release, from which the tests upgrade and to which they roll back.

use std::{env, fs, path::Path};

use anyhow::{Context, Result};

use super::{Plan, fill, is_complete};
use crate::{
    cargo, paths,
    process::{Run, command},
};

const COMMIT: &str = "415a7c200c3345f488e3667e0369921878bb0c50";

pub fn plan(plan: &mut Plan) {
    let short = &COMMIT[..7];
    let folder = paths::cache().join(format!("released-{short}"));
    let link = paths::tools_bin().join("weir-released");
    let is_built = is_complete(&folder) && link.read_link().is_ok_and(|to| to.starts_with(&folder));
    if is_built || env::var_os("WEIR_RELEASED").is_some() {
        return;
    }
    plan.programs(&[("git", "git"), ("tar", "tar")]);
    plan.step(format!("the released weir, built from commit {short}"), move || {
        fill(&folder, build)?;
        paths::link(&folder.join("weir"), &link)
    });
}

/// Keeps the binary alone.
fn build(folder: &Path) -> Result<()> {
    let (source, archive) = (folder.join("source"), folder.join("source.tar"));
    command("git")
        // In a CI container the checkout belongs to another user.
        .args(["-c", &format!("safe.directory={}", paths::workspace().display())])
        .args(["archive", COMMIT, "--output"])
        .arg(&archive)
        .read()
        .context("this needs the whole history (`git fetch --unshallow`), or WEIR_RELEASED")?;
    fs::create_dir(&source)?;
    command("tar").args(["--no-same-owner", "-xf"]).arg(&archive).current_dir(&source).run()?;
    let mut cargo = cargo::command();
    cargo.args(["build", "--locked", "--package=weir", "--target-dir=target"]).current_dir(&source);
    fs::copy(cargo::collect(&mut cargo)?.binary("weir")?, folder.join("weir"))?;
    fs::remove_file(archive)?;
    Ok(fs::remove_dir_all(source)?)
}
