{{/* The metricsBindAddress of `config` or of existingConfigMap; nothing if that cannot be read. */}}
{{- define "weir.givenMetricsAddress" -}}
{{- if .Values.existingConfigMap }}
{{- with lookup "v1" "ConfigMap" .Release.Namespace .Values.existingConfigMap }}
{{- get (dig "data" "config.conf" "" . | fromYaml) "metricsBindAddress" | default "127.0.0.1" }}
{{- end }}
{{- else }}
{{- get (.Values.config | default dict) "metricsBindAddress" }}
{{- end }}
{{- end }}

{{/* The port that weir shares with kube-proxy. */}}
{{- define "weir.sharedMetricsPort" -}}
{{- /* The address may have no port, and what ends a bare IPv6 address is none. */}}
{{- include "weir.givenMetricsAddress" . | regexFind "^([^:]*|.*]):[0-9]+$" | splitList ":" | last | default 10249 }}
{{- end }}

{{/* The port of weir's own, if it has one. The PodMonitor needs one where the other is on loopback. */}}
{{- define "weir.extraMetricsPort" -}}
{{- $shared := include "weir.sharedMetricsPort" . }}
{{- if .Values.metricsPort }}
{{- if eq (int .Values.metricsPort) (int $shared) }}
{{- fail (printf "metricsPort must differ from the port of metricsBindAddress, %s" $shared) }}
{{- end }}
{{- int .Values.metricsPort }}
{{- else if and .Values.podMonitor.enabled (include "weir.givenMetricsAddress" . | regexMatch `^(127\.|::1$|\[::1\])`) }}
{{- ternary 10350 10349 (eq $shared "10349") }}
{{- end }}
{{- end }}

{{- define "weir.metricsPort" -}}
{{- include "weir.extraMetricsPort" . | default (include "weir.sharedMetricsPort" .) }}
{{- end }}
