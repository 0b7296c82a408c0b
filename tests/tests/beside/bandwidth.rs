//! The CNI plugin `bandwidth`. It adds an ingress qdisc to a pod's link, where before Linux 6.6 weir
//! needs a qdisc too.

use serde_json::Value;
use weir_tests::addresses::ECHO_PORT;
use weir_tests::matrix::on_each_cni;
use weir_tests::parts::plugins::Attachment;
use weir_tests::{Builder, Lab, Node, Probes, Protocol};

const SIZE: usize = 50_000;

/// The bytes that have passed the device's token bucket.
fn shaped(node: &Node, device: &str) -> u64 {
    let qdiscs = node.sh(&format!("tc -json -statistics qdisc show dev {device} root"));
    let qdiscs: Value = serde_json::from_str(&qdiscs).unwrap();
    assert_eq!(qdiscs[0]["kind"], "tbf", "{qdiscs}");
    qdiscs[0]["bytes"].as_u64().unwrap()
}

/// The requests are answered, and both they and the answers pass the link's token buckets.
fn is_shaped(lab: &Lab, link: &Attachment, probes: Probes, server: &str) {
    let [veth, ifb] = link.node_devices()[..] else { panic!("{:?}", link.node_devices()) };
    probes.get_through(server);
    for probe in probes.only(Protocol::Tcp).sizes(SIZE, SIZE) {
        let before = [veth, ifb].map(|device| (device, shaped(&lab.n1, device)));
        probe.answer();
        for (device, before) in before {
            let bytes = shaped(&lab.n1, device) - before;
            assert!(bytes >= SIZE as u64, "{probe}: {device} shaped only {bytes} bytes");
        }
    }
}

fn serves_and_shapes(builder: Builder, proxy_first: bool) {
    let lab = builder.build();
    let pod = lab.n1.bare_pod("shaped");
    if proxy_first {
        start(&lab);
    }
    let link = Attachment::new(&lab.n1, &pod, lab.cni);
    lab.serve(&pod, "shaped", pod.addresses, ECHO_PORT);
    let [inwards, local, remote] = [&pod, &lab.a1, &lab.b1].map(|backend| {
        let service = lab.service().backends(&[backend]).balancer(lab.n1.vip());
        lab.apply(&service);
        service
    });
    if proxy_first {
        lab.probes(&[&pod], local.internal()).get_through("a1");
    }
    let link = link.bandwidth();
    if !proxy_first {
        start(&lab);
    }

    is_shaped(&lab, &link, lab.probes(&lab.clients(), inwards.external()), "shaped");
    is_shaped(&lab, &link, lab.probes(&[&pod], local.internal()), "a1");
    is_shaped(&lab, &link, lab.probes(&[&pod], remote.internal()), "b1");
}

fn start(lab: &Lab) {
    lab.n1.start(&[]);
    lab.settle();
}

#[test]
fn weir_joins_a_link_that_is_shaped() {
    on_each_cni(|builder| serves_and_shapes(builder, false));
}

#[test]
fn a_link_that_weir_serves_can_be_shaped() {
    on_each_cni(|builder| serves_and_shapes(builder, true));
}

#[test]
fn a_pod_that_reaches_itself_is_shaped() {
    on_each_cni(|builder| {
        let lab = builder.start_n1();
        let pod = lab.n1.bare_pod("shaped");
        let link = Attachment::new(&lab.n1, &pod, lab.cni).bandwidth();
        lab.serve(&pod, "shaped", pod.addresses, ECHO_PORT);
        let service = lab.deploy(lab.service().backends(&[&pod]));
        is_shaped(&lab, &link, lab.probes(&[&pod], service.internal()), "shaped");
    });
}
