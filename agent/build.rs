//! Builds the eBPF programs, so that `cargo build` and `cargo install` need no other step.

use std::{
    env,
    error::Error,
    fs,
    path::{Path, PathBuf},
    process::{Command, exit},
};

use object::{
    build::elf::{Builder, SectionData},
    elf::SHT_STRTAB,
};

/// In `struct btf_ext_header`.
const LINE_INFO_LENGTH: std::ops::Range<usize> = 20..24;
const TARGET: &str = "bpfel-unknown-none";

fn main() {
    if let Err(problem) = build() {
        println!("cargo::error={problem}");
        exit(1);
    }
}

fn variable(name: &str) -> Result<PathBuf, String> {
    env::var_os(name).map(PathBuf::from).ok_or_else(|| format!("cargo did not set {name}"))
}

fn build() -> Result<(), String> {
    let workspace = variable("CARGO_MANIFEST_DIR")?.join("..");
    let out_dir = variable("OUT_DIR")?;
    for input in ["dataplane-ebpf", ".cargo/config.toml"] {
        println!("cargo::rerun-if-changed={}", workspace.join(input).display());
    }
    require_tools()?;

    // All profiles and architectures share one build, beside cargo's own.
    let target_root = out_dir.ancestors().find(|dir| dir.join(".rustc_info.json").exists());
    let target_dir = target_root.unwrap_or(&out_dir).join("ebpf");
    let mut cargo = Command::new(variable("CARGO")?);
    cargo
        .current_dir(&workspace)
        .args(["build", "--package=weir-ebpf", "--profile=bpf", "-Zbuild-std=core"])
        .args(["--target", TARGET, "--target-dir"])
        .arg(&target_dir)
        .env("RUSTC_BOOTSTRAP", "1");
    // These describe the outer build, and would override the BPF target's own flags.
    for name in ["CARGO_ENCODED_RUSTFLAGS", "RUSTFLAGS", "RUSTC_WORKSPACE_WRAPPER"] {
        cargo.env_remove(name);
    }
    let status = cargo.status().map_err(|error| format!("cannot run cargo: {error}"))?;
    if !status.success() {
        return Err("the eBPF programs did not build; the compiler's output is below".into());
    }
    let object = target_dir.join(TARGET).join("bpf/weir-ebpf");
    copy_stripped(&object, &out_dir.join("weir.bpf.o"))
        .map_err(|error| format!("cannot copy {}: {error}", object.display()))
}

/// Leaves out the debug info, from which the linker has made the BTF. It is most of the object, and
/// the agent would hold its relocations in memory.
fn copy_stripped(from: &Path, to: &Path) -> Result<(), Box<dyn Error>> {
    let (original, mut stripped) = (fs::read(from)?, Vec::new());
    let mut elf = Builder::read(original.as_slice())?;
    for section in &mut elf.sections {
        let unused = [".debug_", ".rel.debug_", ".rel.BTF.ext"];
        section.delete |= unused.iter().any(|name| section.name.starts_with(name.as_bytes()));
        if let SectionData::Data(data) = &mut section.data
            && section.name.as_slice() == b".BTF.ext"
            && env::var("PROFILE")? == "release"
        {
            // aya's parser copies all source lines for each function, which takes 25 MiB. They only
            // annotate the verifier's log.
            data.to_mut()[LINE_INFO_LENGTH].fill(0);
        }
    }
    // LLVM keeps the sections' names among the symbols', and this writer keeps them apart.
    let names = elf.sections.add();
    (names.name, names.sh_type) = (".shstrtab".into(), SHT_STRTAB);
    names.data = SectionData::SectionString;
    elf.write(&mut stripped)?;
    Ok(fs::write(to, stripped)?)
}

fn require_tools() -> Result<(), String> {
    let sysroot = Command::new(variable("RUSTC")?)
        .args(["--print", "sysroot"])
        .output()
        .map_err(|error| format!("cannot run rustc: {error}"))?;
    let sysroot = String::from_utf8_lossy(&sysroot.stdout);
    if !Path::new(sysroot.trim()).join("lib/rustlib/src/rust/library/core").exists() {
        return Err("the source of Rust's core library is missing: \
                    run `rustup component add rust-src`"
            .into());
    }
    if Command::new("bpf-linker").arg("--version").output().is_err() {
        return Err("bpf-linker is not on the PATH: run `cargo install bpf-linker --locked`, or \
                    `cargo xtask setup` in a checkout, which also installs the LLVM that it needs"
            .into());
    }
    Ok(())
}
