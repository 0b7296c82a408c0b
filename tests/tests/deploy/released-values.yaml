# The chart's values as release 0.1 had them.
image:
  repository: localhost/weir
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []
apiServer: ""
config: {}
existingConfigMap: ""
extraArgs: []
unlabelledNodes: weir
hostPaths:
  bpffs: /sys/fs/bpf
  cgroupRoot: /sys/fs/cgroup
init:
  enabled: true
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
seLinuxType: spc_t
rollout:
  maxSurge: 1
  minReadySeconds: 5
podMonitor:
  enabled: false
  interval: 30s
  job: kube-proxy
  labels: {}
uninstall:
  drainTimeout: 2m
task:
  name: ""
  node: ""
  args: []
