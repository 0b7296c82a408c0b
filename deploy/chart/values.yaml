image:
  # The name in the archive that `cargo xtask dist` builds. Set your own registry's here.
  repository: localhost/weir
  # Empty means the chart's appVersion.
  tag: ""
  # sha256:..., in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The API server's own address, as https://HOST:PORT and never its ClusterIP. Needed unless there
# is a kube-proxy ConfigMap to copy it from.
apiServer: ""

# KubeProxyConfiguration fields, laid over those copied from kube-proxy. For example:
#   clusterCIDR: 10.244.0.0/16
config: {}

# A ConfigMap with the keys config.conf and kubeconfig.conf, such as kubeadm's kube-proxy, to mount
# in place of a copy. For `helm template` and other tools that cannot read the cluster.
existingConfigMap: ""

# Whose connections are translated in the socket: host, all, or "off" for no cgroup hook.
socketLb: host

# Each of these sets the flag of the same name, which `weir run --help` explains. With null, or an
# empty list, the agent's default holds.

# random, maglev, source-hash, round-robin or least-connections.
algorithm: null
# false keeps sending new flows to a backend that fails.
failover: null
# How outside clients reach a backend: snat, or tunnel or dsr to keep their address.
externalTraffic: null
# Whether established flows skip the kernel's stack: auto, on or off.
offload: null
# How outside traffic reaches another node: direct, or stack to pass the host's firewall.
forward: null
# Source ports for masquerading, as FIRST-LAST.
snatPorts: null

# Devices, by glob. For example: [eth*]. Attaching XDP resets some NICs.
xdp: []
excludeDevices: []
uplinks: []
podLinks: []

# The maps' sizes, which otherwise follow the memory available.
maxFlows: null
maxPendingFlows: null
maxFrontends: null
maxBackends: null
maxAffinity: null

# How many Services get metrics of their own.
serviceMetrics: null
# Sets -v: info, debug, trace or a number.
logLevel: null
# text or json.
loggingFormat: null

# Also serves the metrics on this port of all addresses, where the PodMonitor then asks. Set it while
# kube-proxy runs beside weir, as on a canary node, for that holds the usual port. For example: 10349
metricsPort: null

tunnel:
  # A Secret whose entry `keys` holds the tunnel's keys, in place of the one that the chart makes. For
  # `helm template` and other tools that cannot read the cluster, and would make a new key each time.
  existingSecret: ""

# More flags for `weir run`. They come last, so they override the values above.
extraArgs: []

# Who serves a node without the label weir/proxy: weir, or kube-proxy to switch node by node.
unlabelledNodes: weir

hostPaths:
  bpffs: /sys/fs/bpf
  cgroupRoot: /sys/fs/cgroup

init:
  # A privileged init container mounts the BPF file system where the node has none, and applies
  # kube-proxy's conntrack settings. Turn it off if your nodes do both themselves.
  enabled: true

# The maps are charged to the pod and grow with the flows. At a memory limit the kernel would refuse
# new flows and kill the agent, so there is none; maxFlows and its like bound the maps.
resources:
  requests:
    cpu: 50m
    memory: 256Mi

priorityClassName: system-node-critical
tolerations:
  - operator: Exists
nodeSelector:
  kubernetes.io/os: linux
podAnnotations: {}
podLabels: {}

# The usual container type may not use BPF. Bottlerocket's name for this one is super_t.
seLinuxType: spc_t

rollout:
  # Nodes that upgrade at once. A new pod must be ready before the old one stops.
  maxSurge: 1
  minReadySeconds: 5

podMonitor:
  # Also moves the metrics from loopback to all addresses, unless `config` or `existingConfigMap`
  # says where they go. If that is loopback, metricsPort is 10349 by default.
  enabled: false
  interval: 30s
  # The job label. Dashboards and alerts made for kube-proxy select this one.
  job: kube-proxy
  labels: {}

uninstall:
  # How long each node may take to hand its open flows back. Keep it below Helm's --timeout.
  drainTimeout: 2m

# With a name, `helm template` renders one task in place of the release.
task:
  # migrate, drain, cleanup or debug for one node; uninstall for all of them.
  name: ""
  node: ""
  # More flags for the task's command. For example: [--dry-run]
  args: []
