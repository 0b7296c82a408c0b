# Generated from deploy/chart by `cargo xtask manifests`.
# A pod for weir's commands on the node named below, also when its agent is down.
---
apiVersion: v1
kind: Pod
metadata:
  name: weir-debug
  namespace: kube-system
  labels:
    app.kubernetes.io/name: weir
    app.kubernetes.io/component: debug
spec:
  nodeName: "my-node"
  restartPolicy: Never
  # A pod that is forgotten does not keep its privileges.
  activeDeadlineSeconds: 14400
  serviceAccountName: weir
  hostNetwork: true
  # The cluster's DNS is a Service, so weir cannot depend on it.
  dnsPolicy: Default
  enableServiceLinks: false
  priorityClassName: system-node-critical
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - operator: Exists
  securityContext:
    seccompProfile:
      type: RuntimeDefault
    seLinuxOptions:
      type: spc_t
      level: s0
  containers:
    - name: weir
      args: [wait]
      image: localhost/weir:0.2.0
      imagePullPolicy: IfNotPresent
      terminationMessagePolicy: FallbackToLogsOnError
      # Variables, not flags, so that commands run through `kubectl exec` see them too.
      env:
        - name: WEIR_CONFIG
          value: /var/lib/kube-proxy/config.conf
        - name: WEIR_PIN_DIR
          value: /host/bpf/weir
        - name: WEIR_TUNNEL_KEY_FILE
          value: /etc/weir/tunnel/keys
        - name: WEIR_NODE_NAME
          valueFrom:
            fieldRef:
              fieldPath: spec.nodeName
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
          add: [BPF, NET_ADMIN, PERFMON]
      volumeMounts:
        - name: config
          mountPath: /var/lib/kube-proxy
          readOnly: true
        # Not at /sys/fs/bpf, where the runtimes' default AppArmor profile forbids writing.
        - name: bpffs
          mountPath: /host/bpf
        # weir finds this mount itself, and attaches no higher in it than its own node.
        - name: cgroup
          mountPath: /host/cgroup
          readOnly: true
        - name: run
          mountPath: /run/weir
        - name: tmp
          mountPath: /tmp
  volumes:
    - name: config
      configMap:
        name: kube-proxy
    - name: bpffs
      hostPath:
        path: /sys/fs/bpf
        type: Directory
    - name: cgroup
      hostPath:
        path: /sys/fs/cgroup
        type: Directory
    - name: run
      emptyDir: {}
    - name: tmp
      emptyDir: {}
