# Prometheus 2.42 or later. A partition's owner exports its metrics and the coordinator exports the app's, so they
# are summed over workers. keep_firing_for covers their brief absence during a rebalance.
groups:
  - name: faust-dlq workers
    rules:
      # The workers cannot raise these themselves.
      - alert: DlqNoCoordinator
        expr: >-
          max by (application) (max_over_time(dlq_coordinator[1d]))
          unless max by (application) (dlq_coordinator) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No worker of {{ $labels.application }} evaluates alerts or commands. Are they all down?"
      - alert: DlqPartitionsUnserved
        expr: max by (application, topic) (dlq_partitions) - sum by (application, topic) (dlq_tasks) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partitions of {{ $labels.topic }} have no worker, or are still being restored."
      - alert: DlqKafkaUnreachable
        expr: dlq_kafka_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Kafka does not answer {{ $labels.instance }} of {{ $labels.application }}."
      - alert: DlqLagGrowing
        expr: >-
          sum by (application, topic) (dlq_lag) > 1000
          and sum by (application, topic) (dlq_lag) > sum by (application, topic) (dlq_lag offset 15m)
        for: 15m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.topic }} is {{ $value | humanize }} offsets behind, and falling further behind."
      - alert: DlqRetriesLate
        expr: >-
          histogram_quantile(0.99, sum by (application, topic, le) (rate(dlq_lateness_seconds_bucket[5m]))) > 30
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Retries of {{ $labels.topic }} run {{ $value | humanizeDuration }} after they are due."
      - alert: DlqHandlerStuck
        expr: sum by (application, topic) (dlq_stuck_calls) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} handler calls of {{ $labels.topic }} exceeded their timeout and are still running."
      - alert: DlqPausedForLong
        expr: max by (application, topic) (dlq_paused{reason="operator"}) == 1
        for: 1h
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.topic }} has been paused for an hour. Resume it before the source's retention runs out."

  # The workers' own alerts, whose limits are the `alerts` settings. Leave this group out if webhooks carry them.
  - name: faust-dlq dead letters
    rules:
      - alert: DlqNeedsAction
        expr: >-
          max by (application, topic, name)
          (dlq_alerts{name=~"dying|breaker_open|max_dead|lost_range|oversize|missing_key"}) > 0
        keep_firing_for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.name }} on {{ $labels.topic }}. Run: dlq status {{ $labels.topic }}"
      - alert: DlqNeedsTriage
        expr: >-
          max by (application, topic, name)
          (dlq_alerts{name=~"depth|oldest|expiry_near|rise|new_cause|returned_cause|job_aborted"}) > 0
        keep_firing_for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} on {{ $labels.topic }}. Run: dlq groups {{ $labels.topic }}"
