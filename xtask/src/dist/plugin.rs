//! `cargo xtask plugin` and `cargo xtask krew`: the kubectl plugin's archives, and their manifest.
//!
//! Only macOS can link for macOS, so each system builds its own archives, and the manifest is a
//! step of its own.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use clap::Args;

use super::{
    Architecture,
    archive::{self, Files, sha256},
};
use crate::{
    cargo,
    chart::VERSION,
    paths,
    process::{Run, announce, command},
    setup::{self, Need},
};

const PROGRAM: &str = "kubectl-weir";
const MANIFEST: &str = "weir.krew.yaml";
/// As Go, and so krew, names them.
const SYSTEMS: [&str; 2] = ["linux", "darwin"];
const ARCHITECTURES: [Architecture; 2] = [Architecture::Amd64, Architecture::Arm64];
/// The plugin holds none of the eBPF programs, which have a licence of their own.
const LICENCES: [&str; 2] = ["LICENSE-APACHE", "LICENSE-MIT"];

#[derive(Args)]
pub struct BuildOptions {
    /// The architectures to build
    #[arg(long, value_delimiter = ',', default_value = "amd64,arm64")]
    arch: Vec<Architecture>,
}

#[derive(Args)]
pub struct ManifestOptions {
    /// The folder from which the archives will be downloaded
    #[arg(long, value_name = "URL")]
    url: String,
    /// The project's page
    #[arg(long, value_name = "URL")]
    homepage: String,
}

fn folder() -> PathBuf {
    paths::workspace().join("dist/plugin")
}

fn archive_name(system: &str, architecture: Architecture) -> String {
    format!("{PROGRAM}-{VERSION}-{system}-{}.tar.gz", architecture.name())
}

pub fn build(options: &BuildOptions) -> Result<()> {
    fs::create_dir_all(folder())?;
    for &architecture in &options.arch {
        announce(&format!("building {PROGRAM} for {}", architecture.name()));
        let (system, mut cargo) = if cfg!(target_os = "macos") {
            let target = format!("{}-apple-darwin", architecture.processor());
            command("rustup").args(["target", "add", &target]).run()?;
            let mut cargo = cargo::command();
            cargo.args(["build", "--locked", "--target", &target]);
            ("darwin", cargo)
        } else {
            setup::ensure(&[Need::Compiler, Need::Target(architecture)])?;
            ("linux", architecture.cargo_build())
        };
        let built = cargo::collect(cargo.args(["--package", PROGRAM, "--release"]))?;

        let mut files = Files::default();
        files.add_program(PROGRAM, fs::read(built.binary(PROGRAM)?)?);
        for name in LICENCES {
            files.add(name, fs::read(paths::workspace().join(name))?);
        }
        let path = folder().join(archive_name(system, architecture));
        fs::write(&path, archive::gzip(&files.tar()?)?)?;
        println!("{}", path.display());
    }
    Ok(())
}

pub fn write_manifest(options: &ManifestOptions) -> Result<()> {
    let path = folder().join(MANIFEST);
    fs::write(&path, manifest(&folder(), options)?)?;
    println!("{}", path.display());
    Ok(())
}

fn manifest(archives: &Path, options: &ManifestOptions) -> Result<String> {
    let mut platforms = Vec::new();
    for system in SYSTEMS {
        for architecture in ARCHITECTURES {
            let name = archive_name(system, architecture);
            let content = fs::read(archives.join(&name)).with_context(|| {
                format!("cannot read {name}, which `cargo xtask plugin` builds on {system}")
            })?;
            platforms.push(format!(
                include_str!("krew-platform.yaml"),
                system = system,
                architecture = architecture.name(),
                uri = quote(&format!("{}/{name}", options.url.trim_end_matches('/'))),
                sha256 = quote(&sha256(&content)?),
            ));
        }
    }
    let head =
        format!(include_str!("krew.yaml"), version = VERSION, homepage = quote(&options.homepage));
    Ok(head + &platforms.concat())
}

/// A JSON string is a YAML one too.
fn quote(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn the_manifest_has_every_platforms_own_checksum_or_is_not_written() {
        let folder = tempfile::tempdir().unwrap();
        let options = ManifestOptions {
            url: "https://example.com/v1/".into(),
            homepage: "https://example.com/#weir".into(),
        };
        for system in SYSTEMS {
            for architecture in ARCHITECTURES {
                let name = archive_name(system, architecture);
                let refusal = manifest(folder.path(), &options).unwrap_err();
                assert!(refusal.to_string().contains(&name), "{refusal}");
                fs::write(folder.path().join(&name), &name).unwrap();
            }
        }

        let manifest = manifest(folder.path(), &options).unwrap();
        let spec = &serde_saphyr::from_str::<Value>(&manifest).unwrap()["spec"];
        assert_eq!(spec["version"], format!("v{VERSION}"));
        assert_eq!(spec["homepage"], options.homepage);
        let platforms =
            [("linux", "amd64"), ("linux", "arm64"), ("darwin", "amd64"), ("darwin", "arm64")];
        let platforms = platforms.map(|(os, arch)| {
            let name = format!("kubectl-weir-{VERSION}-{os}-{arch}.tar.gz");
            json!({
                "selector": {"matchLabels": {"os": os, "arch": arch}},
                "uri": format!("https://example.com/v1/{name}"),
                "sha256": sha256(name.as_bytes()).unwrap(),
                "bin": PROGRAM,
            })
        });
        assert_eq!(spec["platforms"], json!(platforms));
    }
}
