//! `cargo xtask dist`: static binaries, the image and the chart, with their checksums.

pub mod archive;
pub mod image;
pub mod installs;
pub mod plugin;

use std::{
    fmt::Write,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};

use self::{
    archive::{Files, sha256},
    image::Image,
};
use crate::{
    cargo,
    chart::{IMAGE, VERSION},
    paths,
    process::{Run, announce, command},
    setup::{self, Need},
};

/// The most that one architecture's image may hold, unpacked.
const IMAGE_LIMIT: usize = 25_000_000;

const LICENCES: [&str; 3] = ["LICENSE-APACHE", "LICENSE-MIT", "dataplane-ebpf/LICENSE-GPL-2.0"];

#[derive(Args)]
pub struct Options {
    /// The architectures to build
    #[arg(long, value_delimiter = ',', default_value = "amd64,arm64")]
    arch: Vec<Architecture>,
    /// Also write the files of the first architecture's image to this folder
    #[arg(long, value_name = "FOLDER")]
    unpacked: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Architecture {
    Amd64,
    Arm64,
}

impl Architecture {
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::Amd64 };

    /// As Go, Debian and image indexes have it.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// As GCC and Rust have it.
    pub fn processor(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    pub fn compiler(self) -> String {
        format!("{}-linux-gnu-gcc", self.processor())
    }

    /// `cargo build`, for programs that need no library.
    pub fn cargo_build(self) -> Command {
        let target = format!("{}-unknown-linux-gnu", self.processor());
        let setting =
            |name| format!("CARGO_TARGET_{}_{name}", target.to_uppercase().replace('-', "_"));
        let mut cargo = cargo::command();
        cargo
            .args(["build", "--locked", "--target", &target])
            .env(setting("RUSTFLAGS"), "-Ctarget-feature=+crt-static")
            .env_remove("RUSTFLAGS");
        if self != Self::HOST {
            // The standard library's source is here for the BPF target, so no other download is needed.
            cargo.arg("-Zbuild-std=std").env("RUSTC_BOOTSTRAP", "1");
            cargo.env(setting("LINKER"), self.compiler());
        }
        cargo
    }
}

pub fn run(options: &Options) -> Result<()> {
    let mut needs = vec![Need::Compiler, Need::Helm];
    needs.extend(options.arch.iter().copied().map(Need::Target));
    setup::ensure(&needs)?;

    let dist = paths::workspace().join("dist");
    paths::fresh_directory(&dist)?;
    let mut images = Vec::new();
    for &architecture in &options.arch {
        let binary = fs::read(build_static(architecture)?)?;
        let name = format!("weir-{VERSION}-linux-{}", architecture.name());
        let mut files = licences(&name)?;
        files.add_program(&format!("{name}/weir"), binary.clone());
        fs::write(dist.join(format!("{name}.tar.gz")), archive::gzip(&files.tar()?)?)?;
        let image = weir_image(architecture, binary)?;
        let size = image.files.size();
        ensure!(size <= IMAGE_LIMIT, "the image holds {size} bytes; its limit is {IMAGE_LIMIT}");
        images.push(image);
    }
    if let (Some(folder), Some(image)) = (&options.unpacked, images.first()) {
        tar::Archive::new(image.files.tar()?.as_slice()).unpack(folder)?;
    }
    let archive = image::archive(IMAGE, VERSION, &images)?;
    fs::write(dist.join(format!("weir-{VERSION}.oci.tar")), archive)?;
    command("helm").args(["package", "deploy/chart", "--destination"]).arg(&dist).read()?;
    write_checksums(&dist)
}

/// Builds a binary that needs no library, and returns its path.
pub fn build_static(architecture: Architecture) -> Result<PathBuf> {
    announce(&format!("building weir for {}", architecture.name()));
    let mut cargo = architecture.cargo_build();
    Ok(cargo::collect(cargo.args(["--package=weir", "--release"]))?.binary("weir")?.to_owned())
}

pub fn weir_image(architecture: Architecture, binary: Vec<u8>) -> Result<Image> {
    let mut files = licences("usr/share/doc/weir")?;
    files.add_program("usr/bin/weir", binary);
    Ok(Image { architecture, files, entrypoint: vec!["/usr/bin/weir"] })
}

fn licences(folder: &str) -> Result<Files> {
    let mut files = Files::default();
    for path in LICENCES {
        let name = path.rsplit('/').next().unwrap_or(path);
        files.add(&format!("{folder}/{name}"), fs::read(paths::workspace().join(path))?);
    }
    Ok(files)
}

fn write_checksums(dist: &Path) -> Result<()> {
    let mut sums = String::new();
    for path in paths::list(dist)? {
        let name = path.file_name().context("a file has a name")?.display();
        let content = fs::read(&path)?;
        println!("{:>10}  dist/{name}", content.len());
        writeln!(sums, "{}  {name}", sha256(&content)?)?;
    }
    Ok(fs::write(dist.join("SHA256SUMS"), sums)?)
}
