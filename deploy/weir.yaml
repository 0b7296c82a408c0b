# Generated from deploy/chart by `cargo xtask manifests`.
# weir for a cluster made by kubeadm, whose ConfigMap kube-proxy it mounts.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: weir
  namespace: kube-system
  labels:
    app.kubernetes.io/name: weir
    app.kubernetes.io/component: agent
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: weir
  labels:
    app.kubernetes.io/name: weir
    app.kubernetes.io/component: agent
# A subset of kube-proxy's role, system:node-proxier.
rules:
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list, watch]
  - apiGroups: ["", events.k8s.io]
    resources: [events]
    verbs: [create, patch, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: weir
  labels:
    app.kubernetes.io/name: weir
    app.kubernetes.io/component: agent
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: weir
subjects:
  - kind: ServiceAccount
    name: weir
    namespace: kube-system
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: weir
  namespace: kube-system
  labels:
    app.kubernetes.io/name: weir
    app.kubernetes.io/component: agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: weir
      app.kubernetes.io/component: agent
  minReadySeconds: 5
  # The old pod serves until the new one is ready, so a broken image halts the rollout and harms no
  # node. The pod declares no ports: on the host's network they would keep the two from coexisting.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: weir
        app.kubernetes.io/component: agent
      annotations:
        kubectl.kubernetes.io/default-container: weir
    spec:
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
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - key: weir/proxy
                    operator: NotIn
                    values: [kube-proxy]
                  # EKS has nodes of these kinds, which run no DaemonSet or have their own proxy.
                  - key: eks.amazonaws.com/compute-type
                    operator: NotIn
                    values: [fargate, auto]
      initContainers:
        - name: init
          args: [init, --bpffs=/host/bpf]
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
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - name: config
              mountPath: /var/lib/kube-proxy
              readOnly: true
            - name: bpffs
              mountPath: /host/bpf
              mountPropagation: Bidirectional
      containers:
        - name: weir
          args:
            - run
            # A socket of the pod's own, since another process may hold the host's health port.
            - --readiness-bind-address=unix:/run/weir/probe.sock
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
            - name: tunnel
              mountPath: /etc/weir/tunnel
              readOnly: true
          resources:
            requests:
              cpu: 50m
              memory: 256Mi
          readinessProbe:
            exec:
              command: [weir, probe, ready, "unix:/run/weir/probe.sock"]
            periodSeconds: 10
            timeoutSeconds: 5
          livenessProbe:
            exec:
              command: [weir, probe, live, "unix:/run/weir/probe.sock"]
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 4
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
        - name: tunnel
          secret:
            secretName: weir-tunnel
            defaultMode: 0400
            # Without it, Services are masqueraded.
            optional: true
