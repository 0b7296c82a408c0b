//! The programs that are kept in the cache, and where each comes from.

use std::{
    env, fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use super::{Plan, apt, download, fill, foreign, is_complete};
use crate::{
    dist::Architecture,
    paths,
    process::{Run, command, quote},
    vm::{Emulator, Kernel},
};

const GO_ARCH: &str = Architecture::HOST.name();

/// Programs of a fixed version, from conda-forge where micromamba is at hand.
pub struct Tool {
    name: &'static str,
    version: &'static str,
    programs: &'static [&'static str],
    /// Ends the names of their links, to tell two versions apart.
    suffix: &'static str,
    conda: &'static [&'static str],
    /// Fetches the makers' release, and returns the subfolder that holds the programs.
    release: fn(&Tool, &Path) -> Result<String>,
}

pub const KUBERNETES_VERSION: &str = "1.34.3";

pub static KUBERNETES: Tool = Tool {
    name: "Kubernetes",
    version: KUBERNETES_VERSION,
    programs: &[
        "kube-apiserver",
        "kube-controller-manager",
        "kube-proxy",
        "kube-scheduler",
        "kubeadm",
        "kubectl",
        "kubelet",
    ],
    suffix: "",
    conda: &["kubernetes-server", "kubernetes-node", "kubernetes-client"],
    release: |Tool { version, programs, .. }, folder| {
        for program in *programs {
            let url = format!("https://dl.k8s.io/release/v{version}/bin/linux/{GO_ARCH}/{program}");
            download::file(&url, &format!("{url}.sha256"), &folder.join(program))?;
            fs::set_permissions(folder.join(program), fs::Permissions::from_mode(0o755))?;
        }
        Ok(String::new())
    },
};

/// Of the oldest Kubernetes that the chart accepts.
pub static OLDEST_API_SERVER: Tool = Tool {
    version: "1.30.3",
    programs: &["kube-apiserver"],
    suffix: "-oldest",
    conda: &["kubernetes-server"],
    ..KUBERNETES
};

pub static ETCD: Tool = Tool {
    name: "etcd",
    version: "3.4.16",
    programs: &["etcd", "etcdctl"],
    suffix: "",
    conda: &["etcd"],
    release: |Tool { version, .. }, folder| {
        let base = format!("https://github.com/etcd-io/etcd/releases/download/v{version}");
        let name = format!("etcd-v{version}-linux-{GO_ARCH}");
        download::archive(&format!("{base}/{name}.tar.gz"), &format!("{base}/SHA256SUMS"), folder)?;
        Ok(name)
    },
};

pub static HELM: Tool = Tool {
    name: "Helm",
    version: "4.2.0",
    programs: &["helm"],
    suffix: "",
    conda: &["kubernetes-helm"],
    release: |Tool { version, .. }, folder| {
        let url = format!("https://get.helm.sh/helm-v{version}-linux-{GO_ARCH}.tar.gz");
        download::archive(&url, &format!("{url}.sha256sum"), folder)?;
        Ok(format!("linux-{GO_ARCH}"))
    },
};

pub static ACTIONLINT: Tool = Tool {
    name: "actionlint",
    version: "1.7.12",
    programs: &["actionlint"],
    suffix: "",
    conda: &["actionlint"],
    release: |Tool { version, .. }, folder| {
        let base = format!(
            "https://github.com/rhysd/actionlint/releases/download/v{version}/actionlint_{version}"
        );
        let url = format!("{base}_linux_{GO_ARCH}.tar.gz");
        download::archive(&url, &format!("{base}_checksums.txt"), folder)?;
        Ok(String::new())
    },
};

pub static CARGO_DENY: Tool = Tool {
    name: "cargo-deny",
    version: "0.19.0",
    programs: &["cargo-deny"],
    suffix: "",
    conda: &["cargo-deny"],
    release: |Tool { version, .. }, folder| {
        let name =
            format!("cargo-deny-{version}-{}-unknown-linux-musl", Architecture::HOST.processor());
        let archive = format!("{name}.tar.gz");
        download::github_archive("EmbarkStudios/cargo-deny", version, &archive, folder)?;
        Ok(name)
    },
};

impl Tool {
    pub(super) fn plan(&'static self, plan: &mut Plan) {
        let Self { name, version, programs, suffix, conda, release } = self;
        let link = move |program| paths::tools_bin().join(format!("{program}{suffix}"));
        let folder = paths::tools().join(format!("{}-{version}", name.to_lowercase()));
        if is_complete(&folder) && programs.iter().all(|name| link(name).exists()) {
            return;
        }
        let source = if download::has_conda() {
            "conda-forge"
        } else {
            download::plan(plan);
            "its releases"
        };
        plan.step(format!("{name} {version}, from {source}"), move || {
            fill(&folder, |folder| {
                let bin = if download::has_conda() {
                    let pinned = conda.iter().map(|package| format!("{package}={version}"));
                    download::conda(&pinned.collect::<Vec<_>>(), folder)?;
                    "conda/bin".to_owned()
                } else {
                    release(self, folder)?
                };
                let bin = folder.join(bin);
                programs.iter().try_for_each(|name| paths::link(&bin.join(name), &link(name)))
            })
        });
    }
}

/// Plans programs from the distribution's packages, without installing those: they would start
/// services, or replace what the machine has.
fn unpacked(plan: &mut Plan, packages: &'static [&str], programs: &'static [&str]) {
    unpack(plan, packages, programs, false);
}

/// The same for programs whose libraries the machine may lack.
fn unpacked_with_libraries(plan: &mut Plan, packages: &'static [&str], programs: &'static [&str]) {
    unpack(plan, packages, programs, true);
}

fn unpack(plan: &mut Plan, packages: &'static [&str], programs: &'static [&str], libraries: bool) {
    const FOLDERS: [&str; 7] = [
        "usr/bin",
        "usr/sbin",
        "bin",
        "sbin",
        "usr/lib/cni",
        "usr/lib/openvswitch-switch",
        "usr/share/openvswitch",
    ];
    if programs.iter().all(|name| paths::tools_bin().join(name).exists()) {
        return;
    }
    plan.step(format!("{}, unpacked from the distribution", packages.join(", ")), move || {
        let folder = paths::tools().join(packages[0]);
        if apt::is_present() {
            let mut wanted: Vec<_> = packages.iter().map(|&name| name.to_owned()).collect();
            if libraries {
                let missing = apt::with_missing_dependencies(packages[0])?.into_iter();
                wanted.extend(missing.filter(|name| name.starts_with("lib")));
            }
            fill(&folder, |folder| apt::unpack(&wanted, folder))?;
        }
        for name in programs {
            let mut program = (FOLDERS.into_iter().map(|bin| folder.join(bin).join(name)))
                .find(|path| path.exists())
                .or_else(|| paths::find_program(name))
                .with_context(|| format!("install {name}, and run the command again"))?;
            let is_executable = fs::metadata(&program)?.permissions().mode() & 0o100 != 0;
            if libraries && is_executable && program.starts_with(&folder) {
                program = write_launcher(&program, &folder)?;
            }
            paths::link(&program, &paths::tools_bin().join(name))?;
        }
        Ok(())
    });
}

/// A script that runs `program` with the libraries that are unpacked under `root`.
fn write_launcher(program: &Path, root: &Path) -> Result<PathBuf> {
    let libraries = format!("lib/{}-linux-gnu", Architecture::HOST.processor());
    let search = env::join_paths([root.join("usr").join(&libraries), root.join(&libraries)])?;
    let script =
        format!("#!/bin/sh\nLD_LIBRARY_PATH={} exec {} \"$@\"\n", quote(search), quote(program));
    let launcher = program.with_added_extension("sh");
    fs::write(&launcher, script)?;
    fs::set_permissions(&launcher, fs::Permissions::from_mode(0o755))?;
    Ok(launcher)
}

pub(super) fn prometheus(plan: &mut Plan) {
    // Releases after Debian 12 give promtool a package of its own.
    let packages: &[_] = if command("apt-cache").args(["show", "promtool"]).read().is_ok() {
        &["prometheus", "promtool"]
    } else {
        &["prometheus"]
    };
    unpacked(plan, packages, &["prometheus", "promtool"]);
}

pub(super) fn runtime(plan: &mut Plan) {
    plan.programs(&[("mkfs.ext4", "e2fsprogs")]);
    unpacked(plan, &["containerd"], &["containerd", "containerd-shim-runc-v2", "ctr"]);
    unpacked(plan, &["runc"], &["runc"]);
    cni_plugins(plan);
    unpacked(plan, &["apparmor"], &["apparmor_parser"]);
}

/// The lab finds the others beside these.
fn cni_plugins(plan: &mut Plan) {
    unpacked(plan, &["containernetworking-plugins"], &["host-local", "loopback", "ptp"]);
}

pub(super) fn neighbours(plan: &mut Plan) {
    cni_plugins(plan);
    unpacked(plan, &["tinyproxy-bin"], &["tinyproxy"]);
    unpacked_with_libraries(plan, &["bird2"], &["bird", "birdcl"]);
    unpacked_with_libraries(plan, &["keepalived"], &["keepalived"]);
    unpacked_with_libraries(plan, &["nfs-kernel-server"], &["exportfs", "rpc.mountd", "rpc.nfsd"]);
    unpacked_with_libraries(
        plan,
        &["openvswitch-switch", "openvswitch-common"],
        &["ovs-vsctl", "ovs-vswitchd", "ovsdb-server", "ovsdb-tool", "vswitch.ovsschema"],
    );
}

pub const KERNEL_ADVICE: &str = "the kernels come from Debian 12; on another system, download its \
     linux-image package for amd64 and name the file in WEIR_KERNEL_DEB";

pub fn can_obtain(kernel: Kernel) -> bool {
    let given = env::var_os("WEIR_KERNEL_DEB").is_some();
    cfg!(target_arch = "x86_64") && (apt::is_debian_12() || given || is_complete(&kernel.folder()))
}

pub(super) fn vm(plan: &mut Plan, kernel: Kernel) {
    plan.programs(&[("depmod", "kmod"), ("ipset", "ipset"), ("wg", "wireguard-tools")]);
    plan.programs(&[("ipvsadm", "ipvsadm"), ("xz", "xz-utils")]);
    unpacked(plan, &["busybox-static"], &["busybox"]);
    let (architecture, emulator) = (kernel.architecture, Emulator(kernel.architecture));
    if paths::find_program(&emulator.program()).is_none() && !is_complete(&emulator.folder()) {
        plan.step(format!("{}, unpacked from the distribution", emulator.package()), move || {
            let packages = apt::with_missing_dependencies(emulator.package())?;
            fill(&emulator.folder(), |folder| apt::unpack(&packages, folder))
        });
    }
    if let Some(root) = kernel.foreign_root().filter(|root| !is_complete(root)) {
        plan.step(format!("Debian for {}, unpacked for QEMU", architecture.name()), move || {
            fill(&root, |root| foreign::unpack_system(architecture, root))
        });
    }
    if !is_complete(&kernel.folder()) {
        plan.step(
            format!("Debian's Linux {}, unpacked for QEMU", kernel.package_name()),
            move || {
                anyhow::ensure!(can_obtain(kernel), KERNEL_ADVICE);
                fill(&kernel.folder(), |folder| {
                    let metapackage = kernel.metapackage();
                    match env::var_os("WEIR_KERNEL_DEB") {
                        Some(archive) => apt::extract(Path::new(&archive), folder)?,
                        None if architecture != Architecture::HOST => {
                            foreign::unpack_kernel(architecture, &metapackage, folder)?;
                        }
                        None => apt::unpack(&[apt::first_dependency(&metapackage)?], folder)?,
                    }
                    kernel.prepare()
                })
            },
        );
    }
}
