//! The kernel's NFS client, whose sockets belong to no process.

use std::{env, fs};

use weir_tests::addresses::pod_network;
use weir_tests::{Endpoint, Family, Lab, Protocol, Service, stdout_of, tools};

const PORT: u16 = 2049;

/// These tests load modules and hook the root cgroup, which no real machine should suffer.
fn lab_in_vm() -> Lab {
    assert!(env::var_os("WEIR_IN_VM").is_some(), "run this with `cargo xtask test --vm`");
    Lab::builder().build()
}

/// The kernel's own server, in the pod `b1`.
fn export(lab: &Lab) {
    lab.b1.sh("modprobe -a nfsd nfsv4
         mount -t nfsd nfsd /proc/fs/nfsd
         mount -t tmpfs state /var/lib
         mkdir -p /var/lib/nfs/v4recovery /run/export
         touch /var/lib/nfs/etab /var/lib/nfs/rmtab
         mount -t tmpfs export /run/export
         echo exported >/run/export/greeting");
    let command = |program, words: &str| {
        let mut command = lab.b1.command(tools::installed(program));
        command.args(words.split(' '));
        command
    };
    stdout_of(&mut command("exportfs", "-i -o rw,fsid=0,no_root_squash,insecure *:/run/export"));
    lab.run_daemon("mountd", command("rpc.mountd", "--foreground -N 3"));
    stdout_of(&mut command("rpc.nfsd", "-N 3 --grace-time 10 --lease-time 10 1"));
}

fn mounts_and_reconnects(lab: &Lab) {
    export(lab);
    for (family, host) in [(Family::V4, 200), (Family::V6, 201)] {
        // The server at addresses that it will lose.
        let first = pod_network(2).plus(host);
        let address = first.ip(family);
        lab.b1.ip(&format!("addr add {address} dev eth0 nodad"));
        lab.n2.ip(&format!("route add {address} dev veth-b1"));
        let at = |endpoint, service: Service| {
            let mut service = service.endpoints([endpoint]);
            service.slices[0].port = PORT;
            lab.deploy(service)
        };
        let service = lab.service().protocols(&[Protocol::Tcp]).on_port(PORT);
        let service = at(Endpoint { addresses: first, ..lab.b1.endpoint() }, service);

        let (server, proto) = (service.cluster_ip(family).ip(), family.pick("tcp", "tcp6"));
        let read = lab.n1.sh(&format!(
            "mkdir -p /run/nfs
             mount -i -t nfs4 -o vers=4.2,soft,timeo=300,retrans=2,proto={proto},addr={server} server:/ /run/nfs
             cat /run/nfs/greeting"
        ));
        assert_eq!(read, "exported\n");

        // The client must connect to the Service again, and not to the backend that it once got.
        at(lab.b1.endpoint(), service);
        lab.b1.ip(&format!("addr del {address} dev eth0"));
        lab.n1.sh(&format!(
            "ss --kill dport = {PORT}; echo {proto} >/run/nfs/reply; umount /run/nfs"
        ));
        let written = fs::read_to_string(lab.b1.reach("/run/export/reply")).unwrap();
        assert_eq!(written.trim(), proto);
    }
    lab.b1.sh("echo 0 >/proc/fs/nfsd/threads");
}

/// Kernel sockets are in the root cgroup, so these miss the socket hooks.
#[test]
#[ignore = "needs a kernel with NFS"]
fn an_nfs_mount_reaches_a_service_from_outside_weirs_cgroup() {
    let lab = lab_in_vm();
    lab.n1.start(&[]);
    mounts_and_reconnects(&lab);
}

#[test]
#[ignore = "needs a kernel with NFS"]
fn an_nfs_mount_reaches_a_service_through_the_socket_hooks() {
    let lab = lab_in_vm();
    lab.n1.sh(&format!("umount {0}; mount -t cgroup2 root {0}", lab.n1.cgroup_root().display()));
    lab.n1.start(&[]);
    mounts_and_reconnects(&lab);
}
