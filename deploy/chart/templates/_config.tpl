{{/*
The data of weir's ConfigMap: kube-proxy's settings and kubeconfig, with the values laid over them.

The settings are copied at the first install and kept under the key `copied.conf`, so that they
outlive kube-proxy's ConfigMap and a value that is removed falls back to them.
*/}}
{{- define "weir.configData" -}}
{{- $own := (lookup "v1" "ConfigMap" .Release.Namespace "weir").data | default dict }}
{{- /* kubeadm keeps both files in the first of these; EKS keeps its settings in the second. */}}
{{- $proxy := (lookup "v1" "ConfigMap" "kube-system" "kube-proxy").data | default dict }}
{{- $eks := (lookup "v1" "ConfigMap" "kube-system" "kube-proxy-config").data | default dict }}
{{- $copied := coalesce (get $own "copied.conf") (get $proxy "config.conf") (get $eks "config") "{}" }}
{{- $kubeconfig := coalesce (get $own "kubeconfig.conf") (get $proxy "kubeconfig.conf") (get $proxy "kubeconfig") }}
{{- if .Values.apiServer }}
{{- $kubeconfig = include "weir.kubeconfig" .Values.apiServer }}
{{- else if not $kubeconfig }}
{{- fail "weir must reach the API server before any ClusterIP works, and found no ConfigMap kube-system/kube-proxy to copy its address from. Give it: --set apiServer=https://HOST:PORT" }}
{{- end }}

{{- $config := fromYaml $copied }}
{{- if hasKey $config "Error" }}
{{- fail (printf "kube-proxy's configuration does not parse: %s" $config.Error) }}
{{- end }}
{{- $fixed := dict "apiVersion" "kubeproxy.config.k8s.io/v1alpha1" "kind" "KubeProxyConfiguration" }}
{{- $_ := set $fixed "clientConnection" (dict "kubeconfig" "/var/lib/kube-proxy/kubeconfig.conf") }}
{{- $config = mergeOverwrite $config (deepCopy .Values.config) $fixed }}
{{- if and .Values.podMonitor.enabled (not .Values.config.metricsBindAddress) }}
{{- $_ := set $config "metricsBindAddress" "0.0.0.0:10249" }}
{{- end }}
{{- toYaml (dict "config.conf" (toYaml $config) "copied.conf" $copied "kubeconfig.conf" $kubeconfig) }}
{{- end }}

{{/* Takes the API server's address. */}}
{{- define "weir.kubeconfig" -}}
apiVersion: v1
kind: Config
current-context: default
contexts:
  - name: default
    context:
      cluster: default
      user: default
clusters:
  - name: default
    cluster:
      server: {{ quote . }}
      certificate-authority: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt
users:
  - name: default
    user:
      tokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token
{{- end }}
