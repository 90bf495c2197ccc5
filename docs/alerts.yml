# Prometheus rules for one installation. Set the thresholds to suit your work.
groups:
  - name: fairlane
    rules:
      # A target is Fairlane's if its job's name says so, or if it has lately had Fairlane's metrics.
      - alert: FairlaneProcessDown
        expr: >-
          up == 0 and on (job, instance)
          (up{job=~"(?i).*fairlane.*"} or last_over_time(fairlane_http_requests_total[1d]))
        for: 2m
        annotations:
          summary: "{{ $labels.instance }} of {{ $labels.job }} does not answer"
      - alert: FairlaneNoDequeueService
        expr: absent(fairlane_leases_total)
        for: 2m
        annotations:
          summary: "No service with the dequeue role answers, so no item can start"
      - alert: FairlaneNoOwner
        expr: max by (database) (fairlane_database_owned) == 0
        for: 2m
        annotations:
          summary: "No dequeue service owns {{ $labels.database }}, so nothing in it starts; run fairlane doctor"
      - alert: FairlaneAccountSetAside
        expr: max by (database) (fairlane_accounts_set_aside) > 0
        for: 1m
        annotations:
          summary: "An account of {{ $labels.database }} is set aside, so nothing of it starts; run fairlane doctor"
      - alert: FairlaneNoAdminService
        expr: absent(fairlane_log_up)
        for: 2m
        annotations:
          summary: "No service with the admin role answers, so most other alerts cannot fire"
      - alert: FairlaneNoExecutor
        expr: max by (database, function) (fairlane_unserved) > 0
        for: 5m
        annotations:
          summary: "{{ $labels.function }} has work due, and its executors are down or stay full; run fairlane executors"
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
      - alert: FairlaneLogWarning
        expr: max(fairlane_log_warnings) > 0
        for: 1m
        annotations:
          summary: "The log or a database has gone back, or events are at risk; run fairlane doctor"
      - alert: FairlaneLogLag
        expr: max by (database) (fairlane_log_lag_seconds{lane="events"}) > 60
        for: 5m
        annotations:
          summary: "The processors of {{ $labels.database }} are behind or stopped, or one account floods it"
      # An import may take long, so the other lanes are judged by whether their lag ever shrinks.
      - alert: FairlaneLogStuck
        expr: >-
          max by (database)
          (fairlane_log_lag_seconds{lane!="events"} > 600 and resets(fairlane_log_lag_records[10m]) == 0)
        for: 5m
        annotations:
          summary: "Imports or moves into {{ $labels.database }} pile up; check its processors"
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
        expr: sum(delta(max by (shard) (fairlane_items{state="dead"})[15m:]) > 0)
        annotations:
          summary: "There are new dead letters; run fairlane dead"
      - alert: FairlaneRejectedEvents
        expr: sum(increase(fairlane_processed_events_total{result="rejected"}[15m])) > 0
        annotations:
          summary: "A producer sends bad events; run fairlane rejected"
      # The second half is for a database that is three days old and has never had a snapshot.
      - alert: FairlaneSnapshotOverdue
        expr: >-
          time() - max by (database) (fairlane_last_snapshot_timestamp_seconds) > 3 * 86400
          or (max by (database) (fairlane_accounts) and on (database) fairlane_accounts offset 3d
          unless on (database) fairlane_last_snapshot_timestamp_seconds)
        annotations:
          summary: "Replay of {{ $labels.database }} needs a snapshot within the log's retention"
