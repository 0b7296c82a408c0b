{{- if not .Values.task.name }}
{{- /* `helm template` prints no notes. */}}
{{- range include "weir.warnings" . | fromJsonArray }}
# WARNING: {{ . }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "weir.metadata" (list . "weir" "agent") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "weir.labels" "agent" | nindent 6 }}
  minReadySeconds: {{ .Values.rollout.minReadySeconds }}
  # The old pod serves until the new one is ready, so a broken image halts the rollout and harms no
  # node. The pod declares no ports: on the host's network they would keep the two from coexisting.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ .Values.rollout.maxSurge }}
      maxUnavailable: 0
  template:
    metadata:
      labels:
        {{- include "weir.labels" "agent" | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations:
        kubectl.kubernetes.io/default-container: weir
        {{- if not .Values.existingConfigMap }}
        weir/config-digest: {{ include "weir.configData" . | sha256sum | quote }}
        {{- end }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: weir
      {{- include "weir.pod" . | nindent 6 }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - key: weir/proxy
                    {{- if eq .Values.unlabelledNodes "weir" }}
                    operator: NotIn
                    values: [kube-proxy]
                    {{- else }}
                    operator: In
                    values: [both, weir]
                    {{- end }}
                  {{- include "weir.ordinaryNodes" . | nindent 18 }}
      {{- if .Values.init.enabled }}
      initContainers:
        - name: init
          args: [init, --bpffs=/host/bpf]
          {{- include "weir.container" . | nindent 10 }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            {{- include "weir.configMount" . | nindent 12 }}
            - name: bpffs
              mountPath: /host/bpf
              mountPropagation: Bidirectional
      {{- end }}
      containers:
        - name: weir
          args:
            - run
            # A socket of the pod's own, since another process may hold the host's health port.
            - --readiness-bind-address=unix:/run/weir/probe.sock
            {{- with .Values.socketLb }}
            {{- if ne . "host" }}
            - --socket-lb={{ . }}
            {{- end }}
            {{- end }}
            {{- range concat (include "weir.flags" . | fromJsonArray) (.Values.extraArgs | default list) }}
            - {{ quote . }}
            {{- end }}
          {{- include "weir.nodeContainer" . | nindent 10 }}
            - name: tunnel
              mountPath: /etc/weir/tunnel
              readOnly: true
          {{- with .Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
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
      {{- include "weir.volumes" (list . "weir") | nindent 6 }}
        - name: tunnel
          secret:
            secretName: {{ (.Values.tunnel).existingSecret | default "weir-tunnel" }}
            defaultMode: 0400
            # Without it, Services are masqueraded.
            optional: true
{{- end }}
