{{- define "weir.flagValues" -}}
algorithm failover externalTraffic offload forward snatPorts xdp excludeDevices uplinks podLinks
maxFlows maxPendingFlows maxFrontends maxBackends maxAffinity serviceMetrics logLevel loggingFormat
{{- end }}

{{/* The flags of `weir run` that the values set, as a JSON array. */}}
{{- define "weir.flags" -}}
{{- $flags := list }}
{{- range $name := regexFindAll `\w+` (include "weir.flagValues" .) -1 }}
{{- $flag := kebabcase $name }}
{{- $value := index $.Values $name }}
{{- if kindIs "invalid" $value }}
{{- $value = "" }}
{{- else if kindIs "slice" $value }}
{{- $value = join "," $value }}
{{- else if kindIs "float64" $value }}
{{- /* A million from a file would print as 1e+06. */}}
{{- $value = int64 $value }}
{{- else if and (eq $name "offload") (kindIs "bool" $value) }}
{{- /* YAML reads a bare on or off as a boolean. */}}
{{- $value = ternary "on" "off" $value }}
{{- end }}
{{- $value = toString $value }}
{{- if eq $name "logLevel" }}
{{- $flag = "v" }}
{{- $value = get (dict "info" "0" "debug" "4" "trace" "6") $value | default $value }}
{{- end }}
{{- if $value }}
{{- $flags = append $flags (printf "--%s=%s" $flag $value) }}
{{- end }}
{{- end }}
{{- with include "weir.extraMetricsPort" . }}
{{- $flags = append $flags (print "--extra-metrics-bind-address=0.0.0.0:" .) }}
{{- end }}
{{- toJson $flags }}
{{- end }}
