{{- /*
A node goes on serving from its pinned state when the agent's pod is deleted, so uninstalling has to
visit every node. A DaemonSet does that. Helm waits only for Jobs, so a Job waits for the DaemonSet.
*/}}
{{- define "weir.hook" -}}
annotations:
  helm.sh/hook: post-delete
  helm.sh/hook-weight: {{ quote . }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{- /*
`helm template` prints hooks like any other object, and kubectl would run them at once. It has no
cluster to look things up in, which tells it from an installation.
*/}}
{{- $hooks := and (not .Values.task.name) (lookup "v1" "Namespace" "" "kube-system") }}
{{- if or $hooks (eq .Values.task.name "uninstall") }}
{{- if not .Values.existingConfigMap }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "weir.metadata" (list . "weir-uninstall" "uninstall") | nindent 2 }}
  {{- if $hooks }}
  {{- include "weir.hook" 0 | nindent 2 }}
  {{- end }}
data:
  {{- include "weir.configData" . | nindent 2 }}
---
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "weir.metadata" (list . "weir-uninstall" "uninstall") | nindent 2 }}
  {{- if $hooks }}
  {{- include "weir.hook" 0 | nindent 2 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "weir.metadata" (list . "weir-uninstall" "uninstall") | nindent 2 }}
  {{- if $hooks }}
  {{- include "weir.hook" 0 | nindent 2 }}
  {{- end }}
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [weir, weir-uninstall]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "weir.metadata" (list . "weir-uninstall" "uninstall") | nindent 2 }}
  {{- if $hooks }}
  {{- include "weir.hook" 0 | nindent 2 }}
  {{- end }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: weir-uninstall
subjects:
  - kind: ServiceAccount
    name: weir-uninstall
    namespace: {{ .Release.Namespace }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "weir.metadata" (list . "weir-uninstall" "uninstall") | nindent 2 }}
  {{- if $hooks }}
  {{- include "weir.hook" 1 | nindent 2 }}
  {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "weir.labels" "uninstall" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "weir.labels" "uninstall" | nindent 8 }}
    spec:
      serviceAccountName: weir-uninstall
      {{- include "weir.pod" . | nindent 6 }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  {{- include "weir.ordinaryNodes" . | nindent 18 }}
      # A pod is ready once its node is clean.
      initContainers:
        - name: cleanup
          args:
            - cleanup
            - --unless-daemonset={{ .Release.Namespace }}/weir
            - --drain
            - --force
            - --timeout={{ .Values.uninstall.drainTimeout }}
          {{- include "weir.nodeContainer" . | nindent 10 }}
      containers:
        - name: done
          args: [wait]
          {{- include "weir.container" . | nindent 10 }}
          {{- include "weir.confined" list | nindent 10 }}
      {{- include "weir.volumes" (list . "weir-uninstall") | nindent 6 }}
{{- end }}

{{- if $hooks }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "weir.metadata" (list . "weir-uninstall" "uninstall-wait") | nindent 2 }}
  {{- include "weir.hook" 2 | nindent 2 }}
spec:
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels:
        {{- include "weir.labels" "uninstall-wait" | nindent 8 }}
    spec:
      restartPolicy: Never
      serviceAccountName: weir-uninstall
      {{- include "weir.pod" . | nindent 6 }}
      containers:
        - name: weir
          args: [wait, --daemonset={{ .Release.Namespace }}/weir-uninstall]
          {{- include "weir.container" . | nindent 10 }}
          {{- include "weir.confined" list | nindent 10 }}
          volumeMounts:
            {{- include "weir.configMount" . | nindent 12 }}
      volumes:
        - name: config
          configMap:
            name: {{ .Values.existingConfigMap | default "weir-uninstall" }}
{{- end }}
