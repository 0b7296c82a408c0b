{{/* Values that install, but do not do what was meant, as a JSON array of sentences. */}}
{{- define "weir.warnings" -}}
{{- concat (include "weir.keyWarnings" . | fromJsonArray) (include "weir.metricsWarnings" . | fromJsonArray) | toJson }}
{{- end }}

{{- define "weir.metricsWarnings" -}}
{{- $warnings := list }}
{{- if and .Values.podMonitor.enabled (not (include "weir.extraMetricsPort" .)) }}
{{- $remedy := "Give weir a port of its own: --set metricsPort=10349" }}
{{- if and .Values.existingConfigMap (not (include "weir.givenMetricsAddress" .)) }}
{{- $warnings = append $warnings (printf "the PodMonitor cannot reach metrics on loopback, where they are unless the ConfigMap %q says otherwise. %s" .Values.existingConfigMap $remedy) }}
{{- end }}
{{- if or (eq .Values.unlabelledNodes "kube-proxy") (lookup "apps/v1" "DaemonSet" "kube-system" "kube-proxy") }}
{{- $warnings = append $warnings (printf "weir has no metrics on a node where kube-proxy holds port %s. %s" (include "weir.metricsPort" .) $remedy) }}
{{- end }}
{{- end }}
{{- toJson $warnings }}
{{- end }}

{{/* The schema refuses an unknown key everywhere but in the values that are handed on whole. */}}
{{- define "weir.keyWarnings" -}}
{{- $known := list "config.apiVersion" "config.kind" "config.metadata"
  "resources.requests" "resources.limits" "resources.claims"
  "tolerations.key" "tolerations.operator" "tolerations.value" "tolerations.effect" "tolerations.tolerationSeconds" }}
{{- range .Files.Get "config-fields.txt" | trim | splitList "\n" }}
{{- $known = append $known (print "config." (trim .)) }}
{{- end }}
{{- $unknown := list }}
{{- range $name := list "config" "resources" "tolerations" }}
{{- $value := index $.Values $name }}
{{- range ternary $value (list $value) (kindIs "slice" $value) }}
{{- $unknown = concat $unknown (include "weir.unknownKeys" (list $known $name .) | fromJsonArray) }}
{{- end }}
{{- end }}
{{- /* One of weir's own settings may have been put under `config`. */}}
{{- $known = concat $known (keys .Values | sortAlpha) (regexFindAll `\w+` (include "weir.flagValues" .) -1) (list "metricsPort") }}
{{- $warnings := list }}
{{- range uniq $unknown }}
{{- $nearest := include "weir.nearestKey" (list $known .) }}
{{- $hint := empty $nearest | ternary "." (printf "; is it %s?" $nearest) }}
{{- $warnings = append $warnings (printf "the unknown value %q is ignored%s" . $hint) }}
{{- end }}
{{- toJson $warnings }}
{{- end }}

{{/* Takes the known paths, a path and its value. Gives the unknown paths below it, as a JSON array. */}}
{{- define "weir.unknownKeys" -}}
{{- $known := index . 0 }}
{{- $unknown := list }}
{{- if kindIs "map" (index . 2) }}
{{- range $key, $value := index . 2 }}
{{- $path := print (index $ 1) "." $key }}
{{- if contains (print " " $path ".") (print " " (join " " $known)) }}
{{- $unknown = concat $unknown (include "weir.unknownKeys" (list $known $path $value) | fromJsonArray) }}
{{- else if not (has $path $known) }}
{{- $unknown = append $unknown $path }}
{{- end }}
{{- end }}
{{- end }}
{{- toJson $unknown }}
{{- end }}

{{/*
Takes the known paths and an unknown one. Gives the key or section whose name is nearest, if one is
near. It may be at any depth, since a key can be misplaced too; a sibling wins a tie.
*/}}
{{- define "weir.nearestKey" -}}
{{- $parts := splitList "." (index . 1) }}
{{- $name := last $parts | lower }}
{{- $limit := max 2 (div (len $name) 3) }}
{{- $candidates := list }}
{{- range index . 0 }}
{{- $path := list }}
{{- range splitList "." . }}
{{- $path = append $path . }}
{{- if and (le (len .) (add (len $name) $limit)) (ge (len .) (sub (len $name) $limit)) }}
{{- $candidates = append $candidates (join "." $path) }}
{{- end }}
{{- end }}
{{- end }}
{{- $nearest := "" }}
{{- $best := mul 2 (add1 $limit) }}
{{- range uniq $candidates }}
{{- $path := splitList "." . }}
{{- $distance := include "weir.editDistance" (list $name (last $path | lower)) }}
{{- $score := add (mul 2 $distance) (deepEqual (initial $path) (initial $parts) | ternary 0 1) }}
{{- if lt $score $best }}
{{- $nearest = . }}
{{- $best = $score }}
{{- end }}
{{- end }}
{{- $nearest }}
{{- end }}

{{/* Takes two words, and gives their Levenshtein distance. */}}
{{- define "weir.editDistance" -}}
{{- $columns := splitList "" (index . 1) }}
{{- $above := until (len $columns | add1 | int) }}
{{- range $i, $a := splitList "" (index . 0) }}
{{- $row := list (add1 $i) }}
{{- range $j, $b := $columns }}
{{- $replaced := add (index $above $j) (eq $a $b | ternary 0 1) }}
{{- $row = append $row (min $replaced (add1 (last $row)) (add1 (index $above (add1 $j)))) }}
{{- end }}
{{- $above = $row }}
{{- end }}
{{- last $above }}
{{- end }}
