//! The reference CNI plugins, called as a container runtime calls them.

use std::fs::File;

use serde_json::{Value, json};

use super::{Part, write};
use crate::addresses::{ECHO_PORT, balancer_network, pod_network};
use crate::{Addresses, Cni, Host, Lab, Node, stdout_of, tools};

/// The router, on the network of the pods' second links.
pub const SECOND_GATEWAY: Addresses =
    Addresses::new([172, 16, 0, 1], [0xfd00, 0x16, 0, 0, 0, 0, 0, 1]);

/// One link of a pod, and what the plugins have made of it so far.
pub struct Attachment<'a> {
    node: &'a Node,
    pod: &'a Host,
    device: &'static str,
    result: Value,
}

impl<'a> Attachment<'a> {
    /// Links a pod from [`Node::bare_pod`] with `ptp`, or on the overlay with `bridge`.
    pub fn new(node: &'a Node, pod: &'a Host, cni: Cni) -> Self {
        let mut config = match cni {
            Cni::Routed => json!({"type": "ptp"}),
            Cni::Overlay => json!({
                "type": "bridge", "bridge": "cni0", "isGateway": true, "hairpinMode": true, "mtu": 1450,
            }),
        };
        let gateway = pod_network(node.number).plus(1);
        config["ipam"] = ipam(pod.addresses, 24, gateway, ["0.0.0.0/0", "::/0"]);
        pod.ip("link set lo up");
        Self { node, pod, device: "eth0", result: Value::Null }.add(config)
    }

    pub fn portmap(self) -> Self {
        let mappings = ["tcp", "udp"].map(|protocol| {
            json!({"hostPort": host_port(self.pod), "containerPort": ECHO_PORT, "protocol": protocol})
        });
        self.add(json!({"type": "portmap", "runtimeConfig": {"portMappings": mappings}}))
    }

    /// The limits are too high to slow a test down.
    pub fn bandwidth(self) -> Self {
        let (rate, burst) = (10_000_000_000_u64, 100_000_000);
        self.add(json!({
            "type": "bandwidth",
            "ingressRate": rate, "ingressBurst": burst, "egressRate": rate, "egressBurst": burst,
        }))
    }

    /// The node's end of the link, and then the device that `bandwidth` has added.
    pub fn node_devices(&self) -> Vec<&str> {
        let devices = self.result["interfaces"].as_array().into_iter().flatten();
        let on_node = devices.filter(|device| device["sandbox"].is_null());
        on_node
            .filter_map(|device| device["name"].as_str())
            .filter(|&name| name != "cni0")
            .collect()
    }

    fn add(self, mut config: Value) -> Self {
        config["cniVersion"] = "1.0.0".into();
        config["name"] = self.device.into();
        if !self.result.is_null() {
            config["prevResult"] = self.result;
        }
        let input = format!("/run/cni-{}.json", self.pod.name);
        write(self.node, &input, &config.to_string());
        // Only one is linked among the tools, since another would hide iproute2's `bridge`.
        let ptp = tools::installed("ptp").canonicalize().expect("the plugin exists");
        let folder = ptp.parent().expect("the plugin is in a folder");
        let kind = config["type"].as_str().expect("a plugin has a type");
        let printed = stdout_of(
            (self.node.command(folder.join(kind)))
                .env("CNI_COMMAND", "ADD")
                .env("CNI_CONTAINERID", &self.pod.name)
                .env("CNI_NETNS", format!("/run/netns/{}", self.pod.addresses.v4))
                .env("CNI_IFNAME", self.device)
                .env("CNI_PATH", folder)
                .stdin(File::open(self.node.reach(input)).expect("the file was just written")),
        );
        Self { result: serde_json::from_str(&printed).expect("a plugin answers in JSON"), ..self }
    }
}

/// Links a pod with the plugins that `parts` name.
pub(crate) fn link(node: &Node, pod: &Host, cni: Cni, parts: &[Part]) {
    parts.iter().fold(Attachment::new(node, pod, cni), |attachment, part| match part {
        Part::Portmap => attachment.portmap(),
        Part::Bandwidth => attachment.bandwidth(),
        _ => attachment,
    });
}

/// The port on its node's addresses that `portmap` leads to the pod's echo server.
pub fn host_port(pod: &Host) -> u16 {
    10_000 + u16::from(pod.addresses.v4.octets()[3])
}

/// The addresses of the pod's second link.
pub fn second_addresses(pod: &Host) -> Addresses {
    SECOND_GATEWAY.plus(pod.addresses.v4.to_bits() & 0xffff)
}

/// Gives each pod a link `net1` on its node's uplink, as Multus does. What it sends there leaves by
/// the uplink without passing through the node's stack.
pub(super) fn add_second_links(lab: &Lab, kind: &str) {
    let gateway = SECOND_GATEWAY;
    lab.router.ip(&format!(
        "addr add {}/16 dev eth0\naddr add {}/64 dev eth0 nodad preferred_lft 0",
        gateway.v4, gateway.v6
    ));
    for pod in lab.pods() {
        let node = if pod.node_name() == lab.n1.node_name() { &lab.n1 } else { &lab.n2 };
        let Addresses { v4, v6 } = balancer_network(1);
        let routes = [format!("{v4}/16"), format!("{v6}/64")];
        let ipam = ipam(second_addresses(pod), 16, gateway, routes.each_ref().map(String::as_str));
        let config = json!({"type": kind, "master": lab.uplink(node), "ipam": ipam});
        Attachment { node, pod, device: "net1", result: Value::Null }.add(config);
    }
}

fn ipam(own: Addresses, ipv4_length: u8, gateway: Addresses, routes: [&str; 2]) -> Value {
    json!({
        "type": "static",
        "addresses": [
            {"address": format!("{}/{ipv4_length}", own.v4), "gateway": gateway.v4},
            {"address": format!("{}/64", own.v6), "gateway": gateway.v6},
        ],
        "routes": [{"dst": routes[0], "gw": gateway.v4}, {"dst": routes[1], "gw": gateway.v6}],
    })
}
