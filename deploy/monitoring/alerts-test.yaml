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
              description: Services work as they last were, but no change is applied. Read its log.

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
