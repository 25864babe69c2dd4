# Example Prometheus rules, for the /metrics route of `fleet dashboard`, scraped as the job "fleet".
groups:
  - name: fleet
    rules:
      - alert: FleetNonFiniteRollouts
        expr: increase(fleet_rollout_errors_total{kind="non_finite"}[15m]) > 0
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.run }} gave non-finite rollouts"}
      - alert: FleetNonFiniteTaggedRollouts  # such as held-out ones
        expr: increase(fleet_tagged_errors_total{kind="non_finite"}[15m]) > 0
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.run }} gave non-finite rollouts under the tag {{ $labels.tag }}"}
      - alert: FleetNonFiniteMetrics
        expr: increase(fleet_non_finite_metrics_total[15m]) > 0
        labels: {severity: critical}
        annotations: {summary: "the trainer of {{ $labels.run }} logged NaN or infinity"}
      - alert: FleetReplicaFailsOften
        expr: increase(fleet_replica_errors_total[30m]) / increase(fleet_replica_rollouts_total[30m]) > 0.01
        labels: {severity: warning}
        annotations: {summary: "over 1% of the rollouts of {{ $labels.replica }} in {{ $labels.run }} fail"}
      - alert: FleetReloadWentWrong
        expr: increase(fleet_events_total{event=~"check_failed|publish_rejected|halted"}[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.run }}: {{ $labels.event }}"}
      - alert: FleetReplicaOutOfService
        expr: fleet_replica_serving == 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.replica }} of {{ $labels.run }} is out of service"}
      - alert: FleetMakesNoProgress
        expr: changes(fleet_step[1h]) == 0 and fleet_running == 1
        for: 1h
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.run }} has ended no step for an hour"}
      - alert: FleetDashboardDown  # the one that `fleet run` starts dies with the run
        expr: up{job="fleet"} == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "the dashboard does not answer"}
      - alert: FleetStoppedReporting
        expr: time() - fleet_last_report_timestamp_seconds > 300 and fleet_running == 1
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.run }} was not closed, and has stopped reporting"}
