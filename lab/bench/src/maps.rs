//! The kernel's memory for weir's maps.

use std::fs;
use std::os::fd::{AsFd, AsRawFd};

use aya::maps::MapData;
use weir_abi::names;
use weir_lab::Lab;
use weir_lab::usage::field;

use crate::results::real;

/// What the kernel charges for the pinned maps, in MiB.
pub fn mebibytes(lab: &Lab) -> f64 {
    real(bytes(lab)) / real(1 << 20)
}

fn bytes(lab: &Lab) -> u64 {
    let folder = lab.n1.map_pin(names::FLOWS).with_file_name("");
    let pins = fs::read_dir(folder).expect("the maps are pinned").flatten();
    let charge = |map: MapData| {
        let path = format!("/proc/self/fdinfo/{}", map.fd().as_fd().as_raw_fd());
        field(&fs::read_to_string(path).ok()?, "memlock:")
    };
    pins.filter(|pin| pin.path().is_file())
        .map(|pin| MapData::from_pin(pin.path()).ok().and_then(charge).expect("the map has a size"))
        .sum()
}
