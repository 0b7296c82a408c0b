{{- if and .Values.existingConfigMap (or .Values.apiServer .Values.config) }}
{{- fail "existingConfigMap is mounted as it is, so apiServer and config would have no effect: set one or the other" }}
{{- end }}
{{- if not (or .Values.task.name .Values.existingConfigMap) }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "weir.metadata" (list . "weir" "agent") | nindent 2 }}
data:
  {{- include "weir.configData" . | nindent 2 }}
{{- end }}
