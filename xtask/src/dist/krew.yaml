apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: weir
spec:
  version: v{version}
  homepage: {homepage}
  shortDescription: Find faults in Service traffic on every node
  description: |
    Asks weir, the kube-proxy replacement, on every node at once: which nodes
    are well, where they treat a Service differently, and what they decide for
    each flow. It also gathers their reports into one archive.
  caveats: |
    The cluster must run weir, and you must be allowed to exec in its pods.
  platforms:
