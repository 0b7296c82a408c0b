{{/* What all of weir's pods share. Names are fixed, because a node has room for one weir. */}}

{{- define "weir.labels" -}}
app.kubernetes.io/name: weir
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Takes the context, the object's name and its component. */}}
{{- define "weir.metadata" -}}
name: {{ index . 1 }}
namespace: {{ (index . 0).Release.Namespace }}
labels:
  {{- include "weir.labels" (index . 2) | nindent 2 }}
{{- end }}

{{- define "weir.pod" -}}
hostNetwork: true
# The cluster's DNS is a Service, so weir cannot depend on it.
dnsPolicy: Default
enableServiceLinks: false
{{- with .Values.priorityClassName }}
priorityClassName: {{ . }}
{{- end }}
{{- with .Values.nodeSelector }}
nodeSelector:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.tolerations }}
tolerations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
securityContext:
  seccompProfile:
    type: RuntimeDefault
  {{- with .Values.seLinuxType }}
  seLinuxOptions:
    type: {{ . }}
    level: s0
  {{- end }}
{{- end }}

{{- define "weir.ordinaryNodes" -}}
# EKS has nodes of these kinds, which run no DaemonSet or have their own proxy.
- key: eks.amazonaws.com/compute-type
  operator: NotIn
  values: [fargate, auto]
{{- end }}

{{- define "weir.container" -}}
{{- with .Values.image -}}
image: {{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
imagePullPolicy: {{ .pullPolicy }}
{{- end }}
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
{{- end }}

{{/* Takes the capabilities. */}}
{{- define "weir.confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    {{- with . }}
    add: [{{ join ", " . }}]
    {{- end }}
{{- end }}

{{/* A container with the agent's own privileges and view of the node. */}}
{{- define "weir.nodeContainer" -}}
{{ include "weir.container" . }}
{{ include "weir.confined" (list "BPF" "NET_ADMIN" "PERFMON") }}
{{ include "weir.mounts" . }}
{{- end }}

{{- define "weir.configMount" -}}
- name: config
  mountPath: /var/lib/kube-proxy
  readOnly: true
{{- end }}

{{- define "weir.mounts" -}}
volumeMounts:
  {{- include "weir.configMount" . | nindent 2 }}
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
{{- end }}

{{/* Takes the context and the name of the chart's ConfigMap. */}}
{{- define "weir.volumes" -}}
{{- $values := (index . 0).Values -}}
volumes:
  - name: config
    configMap:
      name: {{ $values.existingConfigMap | default (index . 1) }}
  - name: bpffs
    hostPath:
      path: {{ $values.hostPaths.bpffs }}
      type: Directory
  - name: cgroup
    hostPath:
      path: {{ $values.hostPaths.cgroupRoot }}
      type: Directory
  - name: run
    emptyDir: {}
  - name: tmp
    emptyDir: {}
{{- end }}
