# For `promtool test rules`.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a dead agent, but neither a restart nor another exporter
    interval: 1m
    input_series:
      - series: up{job="j",instance="a"}
        values: 1x2 0x120
      - series: weir_build_info{job="j",instance="a"}
        values: 1x2 stale
      - series: up{job="j",instance="b"}
        values: 1x2 0x3 1x120
      - series: weir_build_info{job="j",instance="b"}
        values: 1x120
      - series: up{job="other",instance="a"}
        values: 0x120
    alert_rule_test:
      - alertname: WeirAgentDown
        eval_time: 6m
        exp_alerts: []
      - alertname: WeirAgentDown
        eval_time: 2h
        exp_alerts:
          - exp_labels: {severity: critical, job: j, instance: a}
            exp_annotations:
              summary: weir's agent on a does not answer.
              description: Services work as they last were, but no change is applied. Read its log, or silence this if weir has left the node.

  - name: a target that has vanished, once for all its pods, but neither an upgrade nor a new port
    interval: 1m
    input_series:
      - series: up{job="j",instance="a",node="a",pod="a1"}
        values: 1x2 stale
      - series: weir_build_info{job="j",instance="a",node="a",pod="a1",version="1"}
        values: 1x2 stale
      - series: up{job="j",instance="a",node="a",pod="a2"}
        values: _x3 1x2 stale
      - series: weir_build_info{job="j",instance="a",node="a",pod="a2",version="2"}
        values: _x3 1x2 stale
      - series: up{job="j",instance="b",node="b",pod="b1"}
        values: 1x2 stale
      - series: weir_build_info{job="j",instance="b",node="b",pod="b1",version="1"}
        values: 1x2 stale
      - series: up{job="j",instance="b",node="b",pod="b2"}
        values: _x4 1x120
      - series: weir_build_info{job="j",instance="b",node="b",pod="b2",version="2"}
        values: _x4 1x120
      - series: up{job="j",instance="c",node="c",pod="c1"}
        values: 1x2 stale
      - series: weir_build_info{job="j",instance="c",node="c",pod="c1",version="1"}
        values: 1x2 stale
      - series: up{job="j",instance="c:10349",node="c",pod="c2"}
        values: _x4 1x120
      - series: weir_build_info{job="j",instance="c:10349",node="c",pod="c2",version="1"}
        values: _x4 1x120
    alert_rule_test:
      - alertname: WeirAgentDown
        eval_time: 10m
        exp_alerts: []
      - alertname: WeirAgentDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, job: j, instance: a, node: a}
            exp_annotations:
              summary: weir's agent on a does not answer.
              description: Services work as they last were, but no change is applied. Read its log, or silence this if weir has left the node.
      - alertname: WeirAgentDown
        eval_time: 2h
        exp_alerts:
          - exp_labels: {severity: critical, job: j, instance: a, node: a}
            exp_annotations:
              summary: weir's agent on a does not answer.
              description: Services work as they last were, but no change is applied. Read its log, or silence this if weir has left the node.

  - name: a node that has lost its agent, but not a deleted node while kube-state-metrics can tell
    interval: 1m
    input_series:
      - series: up{job="j",instance="a",node="a",pod="a1"}
        values: 1x2 stale
      - series: weir_build_info{job="j",instance="a",node="a",pod="a1",version="1"}
        values: 1x2 stale
      - series: kube_node_info{node="a"}
        values: 1x30 stale
      - series: up{job="j",instance="b",node="b",pod="b1"}
        values: 1x2 stale
      - series: weir_build_info{job="j",instance="b",node="b",pod="b1",version="1"}
        values: 1x2 stale
      - series: kube_node_info{node="b"}
        values: 1x4 stale
    alert_rule_test:
      - alertname: WeirAgentDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: j, instance: a, node: a}
            exp_annotations:
              summary: weir's agent on a does not answer.
              description: Services work as they last were, but no change is applied. Read its log, or silence this if weir has left the node.
      - alertname: WeirAgentDown
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: critical, job: j, instance: a, node: a}
            exp_annotations:
              summary: weir's agent on a does not answer.
              description: Services work as they last were, but no change is applied. Read its log, or silence this if weir has left the node.
          - exp_labels: {severity: critical, job: j, instance: b, node: b}
            exp_annotations:
              summary: weir's agent on b does not answer.
              description: Services work as they last were, but no change is applied. Read its log, or silence this if weir has left the node.

  - name: metrics that were never in reach, until they are
    interval: 1m
    input_series:
      - series: up{job="j",instance="a"}
        values: 0x20 1x10
      - series: weir_build_info{job="j",instance="a"}
        values: _x21 1x10
    alert_rule_test:
      - alertname: WeirMetricsAbsent
        eval_time: 10m
        exp_alerts: []
      - alertname: WeirMetricsAbsent
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: No agent of weir's is scraped, so its other alerts are blind.
              description: Metrics are on loopback by default, and kube-proxy may hold their port. Set the chart's metricsPort.
      - alertname: WeirMetricsAbsent
        eval_time: 22m
        exp_alerts: []

  - name: a long outage of the API server
    interval: 1m
    input_series:
      - series: weir_state_stale_seconds{instance="a"}
        values: 0+60x10
    alert_rule_test:
      - alertname: WeirStateStale
        eval_time: 5m
        exp_alerts: []
      - alertname: WeirStateStale
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: weir on a has lost touch with the API server.
              description: It serves the last state that it saw. Its log names the request that fails.

  - name: a change that stays unwritten
    interval: 1m
    input_series:
      - series: weir_unprogrammed_services{instance="a"}
        values: 1 0 0 2x5
    alert_rule_test:
      - alertname: WeirServicesUnprogrammed
        eval_time: 4m
        exp_alerts: []
      - alertname: WeirServicesUnprogrammed
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: weir on a cannot write a change to a Service.
              description: Run `weir status` and `weir verify` there. A map is probably full.

  - name: a filling map, but not one that evicts
    interval: 1m
    input_series:
      - series: weir_map_entries{instance="a",map="weir_flows"}
        values: 91x10
      - series: weir_map_capacity{instance="a",map="weir_flows"}
        values: 100x10
      - series: weir_map_entries{instance="a",map="weir_backends"}
        values: 90x10
      - series: weir_map_capacity{instance="a",map="weir_backends"}
        values: 100x10
      - series: weir_map_entries{instance="a",map="weir_pending"}
        values: 100x10
      - series: weir_map_capacity{instance="a",map="weir_pending"}
        values: 100x10
    alert_rule_test:
      - alertname: WeirMapFilling
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, map: weir_flows}
            exp_annotations:
              summary: weir_flows on a is over 90% full.
              description: Run `weir status` there for the flag to raise.

  - name: a flow table that stays full, but not a moment of it
    interval: 1m
    input_series:
      - series: weir_flow_events_total{instance="a",event="flow_table_full"}
        values: 0+5x10
      - series: weir_flow_events_total{instance="b",event="flow_table_full"}
        values: 0x3 9x7
      - series: weir_flow_events_total{instance="a",event="flow_opened"}
        values: 0+500x10
    alert_rule_test:
      - alertname: WeirFlowTableFull
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, event: flow_table_full}
            exp_annotations:
              summary: weir on a has no room for new flows.
              description: They evict unanswered ones, or are dropped. Raise --max-flows.

  - name: the node's drops, but not a Service's
    interval: 1m
    input_series:
      - series: weir_dropped_packets_total{instance="a",reason="ports_exhausted"}
        values: 0+1x10
      - series: weir_dropped_packets_total{instance="a",reason="no_endpoints"}
        values: 0+900x10
      - series: weir_dropped_packets_total{instance="a",reason="no_route"}
        values: 7x10
    alert_rule_test:
      - alertname: WeirNodeDropsPackets
        eval_time: 3m
        exp_alerts: []
      - alertname: WeirNodeDropsPackets
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, reason: ports_exhausted}
            exp_annotations:
              summary: "weir on a drops packets: ports_exhausted."
              description: Run `weir status` there for the remedy, and `weir trace --drops`.

  - name: a balancer that ignores the health check, but not a rollout
    interval: 1m
    input_series:
      - series: weir_dropped_packets_total{instance="a",reason="no_local_endpoints"}
        values: 0+600x20
      - series: weir_dropped_packets_total{instance="b",reason="no_local_endpoints"}
        values: 0+600x5 3000x15
    alert_rule_test:
      - alertname: WeirLocalTrafficDropped
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, reason: no_local_endpoints}
            exp_annotations:
              summary: a gets traffic for a Local Service that has no endpoint there.
              description: Run `weir trace --drops` there, and point the balancer at the health-check port.

  - name: failures that go on, once for all nodes and also past the bound, but not a rolling update's
    interval: 1m
    input_series:
      - series: weir_service_backend_failures_total{instance="a",service_namespace="shop",service_name="web",reason="refuses"}
        values: 40+9x30
      - series: weir_service_backend_failures_total{instance="b",service_namespace="shop",service_name="web",reason="refuses"}
        values: 3+1x30
      - series: weir_service_backend_failures_total{instance="a",reason="silent"}
        values: 5+5x30
      - series: weir_service_backend_failures_total{instance="a",service_namespace="shop",service_name="rolled",reason="refuses"}
        values: 200+200x7 1600x22
    alert_rule_test:
      - alertname: WeirBackendsFailing
        eval_time: 14m
        exp_alerts: []
      - alertname: WeirBackendsFailing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, service_namespace: shop, service_name: web, reason: refuses}
            exp_annotations:
              summary: "Backends of shop/web keep failing: refuses."
              description: Run `kubectl weir status` for the backend and the likely cause.
          - exp_labels: {severity: warning, reason: silent}
            exp_annotations:
              summary: "Backends of a Service without metrics of its own keep failing: silent."
              description: Run `kubectl weir status` for the backend and the likely cause.

  - name: failures that show only as new series, but not old ones under the new pods of an upgrade
    interval: 1m
    input_series:
      - series: weir_service_backend_failures_total{instance="a",service_namespace="shop",service_name="web",reason="refuses"}
        values: _x10 3x30
      - series: weir_service_backend_failures_total{instance="b",service_namespace="shop",service_name="web",reason="refuses"}
        values: _x14 3x30
      - series: weir_service_backend_failures_total{instance="c",service_namespace="shop",service_name="web",reason="refuses"}
        values: _x18 3x30
      - series: weir_service_backend_failures_total{instance="d",service_namespace="shop",service_name="web",reason="refuses"}
        values: _x22 3x30
      - series: weir_service_backend_failures_total{instance="a",pod="1",service_namespace="shop",service_name="old",reason="refuses"}
        values: 7x9 stale
      - series: weir_service_backend_failures_total{instance="a",pod="2",service_namespace="shop",service_name="old",reason="refuses"}
        values: _x10 7x30
      - series: weir_service_backend_failures_total{instance="b",pod="1",service_namespace="shop",service_name="old",reason="refuses"}
        values: 7x13 stale
      - series: weir_service_backend_failures_total{instance="b",pod="2",service_namespace="shop",service_name="old",reason="refuses"}
        values: _x14 7x30
      - series: weir_service_backend_failures_total{instance="c",pod="1",service_namespace="shop",service_name="old",reason="refuses"}
        values: 7x17 stale
      - series: weir_service_backend_failures_total{instance="c",pod="2",service_namespace="shop",service_name="old",reason="refuses"}
        values: _x18 7x30
      - series: weir_service_backend_failures_total{instance="d",pod="1",service_namespace="shop",service_name="old",reason="refuses"}
        values: 7x21 stale
      - series: weir_service_backend_failures_total{instance="d",pod="2",service_namespace="shop",service_name="old",reason="refuses"}
        values: _x22 7x30
    alert_rule_test:
      - alertname: WeirBackendsFailing
        eval_time: 26m
        exp_alerts:
          - exp_labels: {severity: warning, service_namespace: shop, service_name: web, reason: refuses}
            exp_annotations:
              summary: "Backends of shop/web keep failing: refuses."
              description: Run `kubectl weir status` for the backend and the likely cause.
      - alertname: WeirBackendsFailing
        eval_time: 30m
        exp_alerts: []

  - name: drops that go on, once for all nodes and also past the bound, but not a rolling update's or a scanner's
    interval: 1m
    input_series:
      - series: weir_service_dropped_packets_total{instance="a",service_namespace="shop",service_name="web",reason="no_endpoints"}
        values: 40+9x30
      - series: weir_service_dropped_packets_total{instance="b",service_namespace="shop",service_name="web",reason="no_endpoints"}
        values: 3+1x30
      - series: weir_service_dropped_packets_total{instance="a",reason="no_route"}
        values: 5+5x30
      - series: weir_service_dropped_packets_total{instance="a",service_namespace="shop",service_name="rolled",reason="no_endpoints"}
        values: 200+200x7 1600x22
      - series: weir_service_dropped_packets_total{instance="a",service_namespace="shop",service_name="scanned",reason="source_range"}
        values: 0+900x30
      - series: weir_service_dropped_packets_total{instance="a",service_namespace="shop",service_name="scanned",reason="unknown_port"}
        values: 0+900x30
      - series: weir_service_dropped_packets_total{instance="a",service_namespace="shop",service_name="scanned",reason="no_local_endpoints"}
        values: 0+900x30
    alert_rule_test:
      - alertname: WeirServiceDropsPackets
        eval_time: 14m
        exp_alerts: []
      - alertname: WeirServiceDropsPackets
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, service_namespace: shop, service_name: web, reason: no_endpoints}
            exp_annotations:
              summary: "Packets for shop/web keep being dropped: no_endpoints."
              description: Run `kubectl weir explain` on the Service, and `kubectl weir status` for the remedy.
          - exp_labels: {severity: warning, reason: no_route}
            exp_annotations:
              summary: "Packets for a Service without metrics of its own keep being dropped: no_route."
              description: Run `kubectl weir explain` on the Service, and `kubectl weir status` for the remedy.

  - name: drops that show only as new series, but not old ones under the new pods of an upgrade
    interval: 1m
    input_series:
      - series: weir_service_dropped_packets_total{instance="a",service_namespace="shop",service_name="web",reason="no_endpoints"}
        values: _x10 3x30
      - series: weir_service_dropped_packets_total{instance="b",service_namespace="shop",service_name="web",reason="no_endpoints"}
        values: _x14 3x30
      - series: weir_service_dropped_packets_total{instance="c",service_namespace="shop",service_name="web",reason="no_endpoints"}
        values: _x18 3x30
      - series: weir_service_dropped_packets_total{instance="d",service_namespace="shop",service_name="web",reason="no_endpoints"}
        values: _x22 3x30
      - series: weir_service_dropped_packets_total{instance="a",pod="1",service_namespace="shop",service_name="old",reason="no_endpoints"}
        values: 7x9 stale
      - series: weir_service_dropped_packets_total{instance="a",pod="2",service_namespace="shop",service_name="old",reason="no_endpoints"}
        values: _x10 7x30
      - series: weir_service_dropped_packets_total{instance="b",pod="1",service_namespace="shop",service_name="old",reason="no_endpoints"}
        values: 7x13 stale
      - series: weir_service_dropped_packets_total{instance="b",pod="2",service_namespace="shop",service_name="old",reason="no_endpoints"}
        values: _x14 7x30
      - series: weir_service_dropped_packets_total{instance="c",pod="1",service_namespace="shop",service_name="old",reason="no_endpoints"}
        values: 7x17 stale
      - series: weir_service_dropped_packets_total{instance="c",pod="2",service_namespace="shop",service_name="old",reason="no_endpoints"}
        values: _x18 7x30
      - series: weir_service_dropped_packets_total{instance="d",pod="1",service_namespace="shop",service_name="old",reason="no_endpoints"}
        values: 7x21 stale
      - series: weir_service_dropped_packets_total{instance="d",pod="2",service_namespace="shop",service_name="old",reason="no_endpoints"}
        values: _x22 7x30
    alert_rule_test:
      - alertname: WeirServiceDropsPackets
        eval_time: 26m
        exp_alerts:
          - exp_labels: {severity: warning, service_namespace: shop, service_name: web, reason: no_endpoints}
            exp_annotations:
              summary: "Packets for shop/web keep being dropped: no_endpoints."
              description: Run `kubectl weir explain` on the Service, and `kubectl weir status` for the remedy.
      - alertname: WeirServiceDropsPackets
        eval_time: 30m
        exp_alerts: []

  - name: one alert for a claim that every node loses
    interval: 1m
    input_series:
      - series: weir_lost_claims{job="j",instance="a",node="a"}
        values: 2x20
      - series: weir_lost_claims{job="j",instance="b",node="b"}
        values: 2x20
    alert_rule_test:
      - alertname: WeirLostClaims
        eval_time: 10m
        exp_alerts: []
      - alertname: WeirLostClaims
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: j}
            exp_annotations:
              summary: Several Services ask for the same address and port.
              description: The loser has an Event, and `weir explain IP:PORT` names the winner.

  - name: a port that stays taken
    interval: 1m
    input_series:
      - series: weir_unbound_ports{instance="a"}
        values: 1x20
    alert_rule_test:
      - alertname: WeirPortsUnbound
        eval_time: 10m
        exp_alerts: []
      - alertname: WeirPortsUnbound
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: weir on a cannot listen on a health port.
              description: Its log names the port. Another process holds it, perhaps kube-proxy.

  - name: repairs that go on, but not a single one
    interval: 1m
    input_series:
      - series: weir_repairs_total{instance="a",kind="hook"}
        values: 0+1x70
      - series: weir_repairs_total{instance="b",kind="hook"}
        values: 0x20 3x50
    alert_rule_test:
      - alertname: WeirKeepsRepairing
        eval_time: 25m
        exp_alerts: []
      - alertname: WeirKeepsRepairing
        eval_time: 55m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, kind: hook}
            exp_annotations:
              summary: Something on a keeps undoing weir's work (hook).
              description: Run `weir preflight` there to see who else is on the hooks.
