# Prometheus alerts for programs that use ridethrough. docs/metrics.md describes the metrics.
groups:
  - name: ridethrough
    rules:
      # In the first two, the second half catches what happened before a process was first scraped.
      - alert: RidethroughCommitsLost
        expr: |
          sum by (job, db_namespace) (
            increase(ridethrough_commits_lost_total[15m]) > 0
            or (ridethrough_commits_lost_total > 0
                unless last_over_time(ridethrough_commits_lost_total[1d] offset 15m)))
        labels: {severity: critical}
        annotations:
          summary: Acknowledged commits are missing after a failover.
          remedy: Recover them from the old primary before it is rebuilt. A synchronous standby prevents this.

      - alert: RidethroughCommitsUnknown
        expr: |
          sum by (job, db_namespace) (
            increase(ridethrough_commits_unknown_total[15m]) > 0
            or (ridethrough_commits_unknown_total > 0
                unless last_over_time(ridethrough_commits_unknown_total[1d] offset 15m)))
        labels: {severity: critical}
        annotations:
          summary: The outcome of some commits is unknown.
          remedy: Pass each CommitUnknown's token to db.resolve() before its work is run again.

      - alert: RidethroughNoPrimary
        expr: max by (job, db_namespace) (increase(ridethrough_primary_absence_seconds_total[2m])) > 45
        labels: {severity: critical}
        annotations:
          summary: Callers had no primary for over 45 s of the last two minutes.
          remedy: Run ridethrough doctor, and see why no standby was promoted.

      - alert: RidethroughFormerPrimary
        expr: sum by (job, db_namespace) (increase(ridethrough_primary_refused_total[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: A former primary is writable again.
          remedy: Stop it before another client writes to it. ridethrough doctor names it.

      - alert: RidethroughCallsFailing
        expr: |
          sum by (job, db_namespace) (
            increase(ridethrough_calls_exhausted_total[5m])
            + increase(ridethrough_calls_past_deadline_total[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Calls ran out of retries or time.
          remedy: See the retries by reason and the pool's use, and check the timeouts with ridethrough doctor.

      - alert: RidethroughPrimaryLost
        expr: sum by (job, db_namespace) (increase(ridethrough_primary_lost_total[15m])) > 0
        labels: {severity: info}
        annotations:
          summary: The primary was lost, restarted or replaced.
          remedy: Run ridethrough doctor, to see that the cluster could survive it again.

      - alert: RidethroughManyRetries
        expr: |
          sum by (job, db_namespace, ridethrough_retry_reason) (rate(ridethrough_retries_total[5m]))
          > on (job, db_namespace) group_left
          0.1 * sum by (job, db_namespace) (rate(ridethrough_transactions_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: There is more than one retry for every ten transactions.
          remedy: For conflicts, shorten transactions and lock rows in one order. Otherwise check the network.

      - alert: RidethroughPoolFull
        expr: |
          sum by (job, db_namespace) (
            db_client_connection_pending_requests > 0
            and ignoring (db_client_connection_state)
            db_client_connection_count{db_client_connection_state="used"}
              >= ignoring (db_client_connection_state) db_client_connection_limit)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Callers keep waiting for a connection from a full pool.
          remedy: Shorten transactions, or raise pool_size within what ridethrough doctor --processes allows.
