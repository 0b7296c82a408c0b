//! Anything with a network namespace: a node, a pod, the router or the client.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use socket2::{Domain, Socket, Type};

use crate::namespace::Namespace;
use crate::socket_maker::SocketMaker;
use crate::{Addresses, Family, stdout_of};

/// What the hosts on one machine share: a cgroup, and the process that makes their sockets in it.
pub(crate) struct Machine {
    /// `None` outside the cluster.
    node: Option<String>,
    pub cgroup: PathBuf,
    sockets: SocketMaker,
}

impl Machine {
    pub fn new(node: Option<&str>, cgroup: PathBuf) -> Arc<Self> {
        Arc::new(Self { node: node.map(str::to_owned), sockets: SocketMaker::new(&cgroup), cgroup })
    }
}

#[derive(Clone)]
pub struct Host {
    pub name: String,
    pub addresses: Addresses,
    namespace: Arc<Namespace>,
    pub(crate) machine: Arc<Machine>,
}

impl Host {
    /// A host with no devices yet.
    pub(crate) fn new(name: &str, addresses: Addresses, machine: &Arc<Machine>) -> Self {
        let namespace = Arc::new(Namespace::new(&machine.cgroup));
        let host = Self { name: name.to_owned(), addresses, namespace, machine: machine.clone() };
        host.sysctls(&[
            ("ipv6/conf/default/accept_dad", "0"),
            ("ipv6/conf/default/accept_ra", "0"),
            ("ipv6/conf/default/accept_redirects", "0"),
            ("ipv4/conf/all/send_redirects", "0"),
            ("ipv4/conf/default/send_redirects", "0"),
            // A new namespace inherits these from the machine.
            ("ipv4/conf/all/rp_filter", "0"),
            ("ipv4/conf/default/rp_filter", "0"),
            ("ipv4/ip_forward", "0"),
            // A refusal must not be lost to a rate limit.
            ("ipv4/icmp_ratemask", "0"),
            ("ipv6/icmp/ratemask", "\n"),
        ]);
        host
    }

    /// The node that this is, or that runs this pod.
    pub fn node_name(&self) -> Option<&str> {
        self.machine.node.as_deref()
    }

    pub fn address(&self, family: Family) -> IpAddr {
        self.addresses.ip(family)
    }

    pub fn at(&self, family: Family, port: u16) -> SocketAddr {
        self.addresses.at(family, port)
    }

    /// Names the network namespace, for `ip link set ... netns PATH` or `nsenter --net=PATH`.
    pub fn netns(&self) -> PathBuf {
        self.namespace.path()
    }

    /// Names the mount namespace, for `nsenter --mount=PATH`.
    pub fn mount_namespace(&self) -> PathBuf {
        self.namespace.mounts_path()
    }

    /// The cgroup of the host's machine, as this process sees it.
    pub fn cgroup(&self) -> &Path {
        &self.machine.cgroup
    }

    /// How this process reaches a path that only the host's processes see.
    pub fn reach(&self, path: impl AsRef<Path>) -> PathBuf {
        self.namespace.reach(path.as_ref())
    }

    /// Runs `work` on a thread inside the namespaces. Sockets made there miss the node's socket
    /// hooks; those from [`Self::socket`] meet them.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.namespace.enter(work)
    }

    /// A socket as a process on this host would get it.
    pub fn socket(
        &self,
        domain: Domain,
        kind: Type,
        protocol: socket2::Protocol,
    ) -> io::Result<Socket> {
        let network = self.namespace.network.as_fd();
        Ok(self.machine.sockets.make(network, (domain, kind, protocol), 1)?.remove(0))
    }

    /// Up to a hundred TCP or UDP sockets, for the wait that one takes.
    pub fn sockets(&self, domain: Domain, kind: Type, count: usize) -> io::Result<Vec<Socket>> {
        self.machine.sockets.make(self.namespace.network.as_fd(), (domain, kind, 0.into()), count)
    }

    /// A command that will run in the host's namespaces and cgroup.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        for name in ["http_proxy", "https_proxy", "all_proxy"] {
            command.env_remove(name).env_remove(name.to_uppercase());
        }
        let namespace = self.namespace.clone();
        let members = File::options().write(true).open(self.machine.cgroup.join("cgroup.procs"));
        let mut members = members.expect("the lab's cgroup exists");
        // SAFETY: the closure only makes system calls.
        unsafe {
            command.pre_exec(move || {
                members.write_all(b"0")?;
                Ok(namespace.join()?)
            });
        }
        command
    }

    /// Runs a shell script that configures or inspects the host, outside its cgroup.
    pub fn sh(&self, script: &str) -> String {
        self.enter(|| stdout_of(Command::new("sh").args(["-ec", script])))
    }

    /// Runs one `ip` command for each line.
    pub fn ip(&self, lines: &str) {
        self.feed(&["ip", "-batch", "-"], lines);
    }

    /// Loads nftables rules.
    pub fn nft(&self, rules: &str) {
        self.feed(&["nft", "-f", "-"], rules);
    }

    /// Sets values under `/proc/sys/net`.
    pub fn sysctls(&self, settings: &[(&str, &str)]) {
        self.enter(|| {
            for (name, value) in settings {
                fs::write(Path::new("/proc/sys/net").join(name), value)
                    .unwrap_or_else(|error| panic!("cannot set {name} on {}: {error}", self.name));
            }
        });
    }

    fn feed(&self, words: &[&str], input: &str) {
        let mut file = tempfile::tempfile().expect("a temporary file can be made");
        writeln!(file, "{input}")
            .and_then(|()| file.rewind())
            .expect("a temporary file takes text");
        let output = self
            .enter(|| Command::new(words[0]).args(&words[1..]).stdin(file).output())
            .unwrap_or_else(|error| {
                panic!("cannot run {}: {error}; `cargo xtask setup` installs it", words[0])
            });
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success(),
            "{} failed on {}: {errors}in:\n{input}",
            words[0],
            self.name
        );
    }
}
