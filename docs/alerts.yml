# Example Prometheus rules. Set the thresholds to suit your work.
groups:
  - name: fairlane
    rules:
      - alert: FairlaneDatabaseDown
        expr: min by (database) (fairlane_database_up) == 0
        for: 1m
        annotations:
          summary: "Database {{ $labels.database }} is not usable; run fairlane doctor"
      - alert: FairlaneLogDown
        expr: min(fairlane_log_up) == 0
        for: 1m
        annotations:
          summary: "The log does not answer, so nothing can be published"
      - alert: FairlaneLogLag
        expr: max by (database) (fairlane_log_lag_seconds{lane="events"}) > 60
        for: 5m
        annotations:
          summary: "The processors of {{ $labels.database }} are behind or stopped, or one account floods it"
      - alert: FairlaneLongWaits
        expr: histogram_quantile(0.5, sum by (le) (rate(fairlane_wait_seconds_bucket[5m]))) > 60
        for: 15m
        annotations:
          summary: "Half of all items wait over a minute; add executors, or run fairlane waits"
      - alert: FairlaneLeasesExpire
        expr: sum(rate(fairlane_expired_leases_total[10m])) > 0.01 * sum(rate(fairlane_leases_total[10m]))
        for: 10m
        annotations:
          summary: "Executors are dying or freezing"
      - alert: FairlaneDeadLetters
        expr: delta(sum(max by (shard) (fairlane_items{state="dead"}))[15m:]) > 0
        annotations:
          summary: "There are new dead letters; run fairlane dead"
      - alert: FairlaneRejectedEvents
        expr: sum(increase(fairlane_processed_events_total{result="rejected"}[15m])) > 0
        annotations:
          summary: "A producer sends bad events; run fairlane rejected"
      - alert: FairlaneSnapshotOverdue
        expr: time() - max by (database) (fairlane_last_snapshot_timestamp_seconds) > 3 * 86400
        annotations:
          summary: "Replay of {{ $labels.database }} needs a snapshot within the log's retention"
