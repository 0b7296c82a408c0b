//! Tells pods and the node from other clients.

use bytemuck::must_cast;
use weir_abi::{Address, FlowKey, detector, family, policy::Client};

use crate::{
    context::Hook,
    maps::{ADDRESSES, CONFIG, DEVICES, Lookup, Only},
};

#[inline(never)]
pub fn of_packet(hook: &Hook, tuple: &FlowKey) -> Client {
    let settings = &CONFIG.only().families[family::index(tuple.family)];
    let from_pod = match settings.detector {
        detector::CIDR => {
            let ([a, b], [c, d]) = (tuple.source.halves(), settings.pod_mask.halves());
            must_cast::<_, Address>([a & c, b & d]) == settings.pod_network
        }
        detector::INTERFACE if hook.at_ingress() => {
            DEVICES.find(&hook.skb.ifindex()).is_some_and(|device| device.pod_traffic != 0)
        }
        _ => false,
    };
    if from_pod {
        Client::Pod
    } else if !hook.at_ingress() && ADDRESSES.find(&tuple.source).is_some() {
        Client::Node
    } else {
        Client::Outside
    }
}

/// For a socket outside the node's own network namespace.
#[inline(always)]
pub fn of_pod_socket(family: u8) -> Client {
    let detected = CONFIG.only().families[family::index(family)].detector != detector::NONE;
    if detected { Client::Pod } else { Client::Outside }
}
