# Generated from deploy/chart by `cargo xtask manifests`.
# Removes weir's state from every node. It refuses while the DaemonSet weir exists.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: weir-uninstall
  namespace: kube-system
  labels:
    app.kubernetes.io/name: weir
    app.kubernetes.io/component: uninstall
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: weir-uninstall
  namespace: kube-system
  labels:
    app.kubernetes.io/name: weir
    app.kubernetes.io/component: uninstall
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [weir, weir-uninstall]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: weir-uninstall
  namespace: kube-system
  labels:
    app.kubernetes.io/name: weir
    app.kubernetes.io/component: uninstall
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: weir-uninstall
subjects:
  - kind: ServiceAccount
    name: weir-uninstall
    namespace: kube-system
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: weir-uninstall
  namespace: kube-system
  labels:
    app.kubernetes.io/name: weir
    app.kubernetes.io/component: uninstall
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: weir
      app.kubernetes.io/component: uninstall
  template:
    metadata:
      labels:
        app.kubernetes.io/name: weir
        app.kubernetes.io/component: uninstall
    spec:
      serviceAccountName: weir-uninstall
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
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  # EKS has nodes of these kinds, which run no DaemonSet or have their own proxy.
                  - key: eks.amazonaws.com/compute-type
                    operator: NotIn
                    values: [fargate, auto]
      # A pod is ready once its node is clean.
      initContainers:
        - name: cleanup
          args:
            - cleanup
            - --unless-daemonset=kube-system/weir
            - --drain
            - --force
            - --timeout=2m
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
      containers:
        - name: done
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
