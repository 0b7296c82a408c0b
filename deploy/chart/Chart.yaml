apiVersion: v2
name: weir
description: A replacement for kube-proxy in Rust and eBPF
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
keywords: [kube-proxy, ebpf, networking]
