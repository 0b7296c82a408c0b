//! Tells pods and the node from other clients.

use bytemuck::must_cast;
use weir_abi::{Address, FlowKey, detector, policy::Client};

use crate::{
    context::Hook,
    maps::{self, DEVICES, Lookup},
};

#[inline(never)]
pub fn of_packet(hook: &Hook, tuple: &FlowKey) -> Client {
    let from_pod = is_pod(tuple, || hook.at_ingress().then(|| hook.skb.ifindex()));
    if from_pod {
        Client::Pod
    } else if !hook.at_ingress()
        && (hook.is_loopback() || maps::local_address(&tuple.source, tuple.family).is_some())
    {
        Client::Node
    } else {
        Client::Outside
    }
}

/// `arrival` gives the device that the packet came in on.
#[inline(always)]
pub fn is_pod(tuple: &FlowKey, arrival: impl FnOnce() -> Option<u32>) -> bool {
    let settings = maps::family_config(tuple.family);
    match settings.detector {
        detector::CIDR => {
            let ([a, b], [c, d]) = (tuple.source.halves(), settings.pod_mask.halves());
            must_cast::<_, Address>([a & c, b & d]) == settings.pod_network
        }
        detector::INTERFACE => arrival()
            .and_then(|ifindex| DEVICES.find(&ifindex))
            .is_some_and(|device| device.pod_traffic != 0),
        _ => false,
    }
}

/// Whether the client may be a pod, for all that the node can tell.
#[inline(always)]
pub fn may_be_pod(hook: &Hook, tuple: &FlowKey) -> bool {
    maps::family_config(tuple.family).detector == detector::NONE
        || of_packet(hook, tuple) == Client::Pod
}

/// For a socket outside the node's own network namespace.
#[inline(always)]
pub fn of_pod_socket(family: u8) -> Client {
    let detected = maps::family_config(family).detector != detector::NONE;
    if detected { Client::Pod } else { Client::Outside }
}
