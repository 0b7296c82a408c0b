# Prometheus alert rules for weir. For the Prometheus operator, `groups` is a PrometheusRule's spec.
# No rule names a job, since weir is often scraped under kube-proxy's.
groups:
  - name: weir
    rules:
      # A target that has vanished has no `up`, so this starts from the agents seen in the last day. It
      # leaves out a node that answers on another port, and one that kube-state-metrics saw deleted.
      - alert: WeirAgentDown
        expr: >-
          max without (pod, version) (last_over_time(weir_build_info[1d]))
          unless on (job, instance) up == 1
          unless on (job, node) weir_build_info{node!=""}
          unless on (node) (
            last_over_time(kube_node_info[25h]) unless on (node) kube_node_info and on () kube_node_info
          )
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: weir's agent on {{ $labels.instance }} does not answer.
          description: Services work as they last were, but no change is applied. Read its log, or silence this if weir has left the node.

      - alert: WeirMetricsAbsent
        expr: absent(weir_build_info)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No agent of weir's is scraped, so its other alerts are blind.
          description: Metrics are on loopback by default, and kube-proxy may hold their port. Set the chart's metricsPort.

      - alert: WeirStateStale
        expr: weir_state_stale_seconds > 300
        labels: {severity: critical}
        annotations:
          summary: weir on {{ $labels.instance }} has lost touch with the API server.
          description: It serves the last state that it saw. Its log names the request that fails.

      - alert: WeirServicesUnprogrammed
        expr: weir_unprogrammed_services > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: weir on {{ $labels.instance }} cannot write a change to a Service.
          description: Run `weir status` and `weir verify` there. A map is probably full.

      # The other maps make room by themselves.
      - alert: WeirMapFilling
        expr: >-
          weir_map_entries{map!~"weir_pending|weir_sockets|weir_traffic"}
          / weir_map_capacity > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.map }} on {{ $labels.instance }} is over 90% full."
          description: Run `weir status` there for the flag to raise.

      - alert: WeirFlowTableFull
        expr: rate(weir_flow_events_total{event="flow_table_full"}[2m]) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: weir on {{ $labels.instance }} has no room for new flows.
          description: They evict unanswered ones, or are dropped. Raise --max-flows.

      # Other reasons are a Service's or a client's doing.
      - alert: WeirNodeDropsPackets
        expr: >-
          rate(weir_dropped_packets_total{reason=~"no_route|no_source_address|ports_exhausted|backend_missing|flow_not_stored|rewrite_failed|unencrypted"}[2m])
          > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "weir on {{ $labels.instance }} drops packets: {{ $labels.reason }}."
          description: Run `weir status` there for the remedy, and `weir trace --drops`.

      - alert: WeirLocalTrafficDropped
        expr: rate(weir_dropped_packets_total{reason="no_local_endpoints"}[2m]) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} gets traffic for a Local Service that has no endpoint there."
          description: Run `weir trace --drops` there, and point the balancer at the health-check port.

      # A series appears with its first failure, which `increase` misses, so a new one counts in full.
      # One that only has a new `pod` is not new. A rolling update's burst ends before `for` does.
      - alert: WeirBackendsFailing
        expr: >-
          sum without (instance, node, pod) (
            weir_service_backend_failures_total
            unless ignoring (pod) last_over_time(weir_service_backend_failures_total[1h] offset 5m)
            or increase(weir_service_backend_failures_total[5m])
          ) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Backends of {{ with $labels.service_name }}{{ $labels.service_namespace }}/{{ . }}{{ else }}a Service without metrics of its own{{ end }} keep failing: {{ $labels.reason }}."
          description: Run `kubectl weir status` for the backend and the likely cause.

      # Scanners and stale clients cause the other reasons, such as source_range, on a sound Service.
      - alert: WeirServiceDropsPackets
        expr: >-
          sum without (instance, node, pod) (
            weir_service_dropped_packets_total{reason=~"no_endpoints|no_route|no_source_address|ports_exhausted|unencrypted|tunnel_blocked"}
            unless ignoring (pod) last_over_time(weir_service_dropped_packets_total[1h] offset 5m)
            or increase(weir_service_dropped_packets_total{reason=~"no_endpoints|no_route|no_source_address|ports_exhausted|unencrypted|tunnel_blocked"}[5m])
          ) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Packets for {{ with $labels.service_name }}{{ $labels.service_namespace }}/{{ . }}{{ else }}a Service without metrics of its own{{ end }} keep being dropped: {{ $labels.reason }}."
          description: Run `kubectl weir explain` on the Service, and `kubectl weir status` for the remedy.

      # Every node loses the same claims, so this is one alert.
      - alert: WeirLostClaims
        expr: max without (instance, node, pod) (weir_lost_claims) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Several Services ask for the same address and port.
          description: The loser has an Event, and `weir explain IP:PORT` names the winner.

      - alert: WeirPortsUnbound
        expr: weir_unbound_ports > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: weir on {{ $labels.instance }} cannot listen on a health port.
          description: Its log names the port. Another process holds it, perhaps kube-proxy.

      - alert: WeirKeepsRepairing
        expr: increase(weir_repairs_total[30m]) > 0 and increase(weir_repairs_total[30m] offset 30m) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Something on {{ $labels.instance }} keeps undoing weir's work ({{ $labels.kind }}).
          description: Run `weir preflight` there to see who else is on the hooks.
