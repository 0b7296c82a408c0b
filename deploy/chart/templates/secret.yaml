{{- if not (or .Values.task.name (.Values.tunnel).existingSecret) }}
{{- $present := lookup "v1" "Secret" .Release.Namespace "weir-tunnel" }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "weir.metadata" (list . "weir-tunnel" "agent") | nindent 2 }}
data:
  # An upgrade keeps what is there, also after a rotation.
  keys: {{ dig "data" "keys" "" $present | default (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
