# promtool test rules monitoring/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: all is well, with a few retries, a full pool for a moment and a restart of the program
    interval: 1m
    input_series:
      - series: 'ridethrough_transactions_total{job="shop", instance="web1", db_namespace="shop"}'
        values: 0+600x19 0+600x20
      - series: 'ridethrough_retries_total{job="shop", instance="web1", db_namespace="shop", ridethrough_retry_reason="conflict"}'
        values: 0+6x19 0+6x20
      - series: 'ridethrough_commits_lost_total{job="shop", instance="web1", db_namespace="shop"}'
        values: 0x40
      - series: 'ridethrough_commits_unknown_total{job="shop", instance="web1", db_namespace="shop"}'
        values: 0x40
      - series: 'ridethrough_calls_exhausted_total{job="shop", instance="web1", db_namespace="shop"}'
        values: 0x40
      - series: 'ridethrough_calls_past_deadline_total{job="shop", instance="web1", db_namespace="shop"}'
        values: 0x40
      - series: 'ridethrough_primary_lost_total{job="shop", instance="web1", db_namespace="shop"}'
        values: 0x40
      - series: 'ridethrough_primary_refused_total{job="shop", instance="web1", db_namespace="shop"}'
        values: 0x40
      - series: 'ridethrough_primary_absence_seconds_total{job="shop", instance="web1", db_namespace="shop"}'
        values: 0x40
      - series: 'db_client_connection_count{job="shop", instance="web1", db_namespace="shop", db_client_connection_state="used"}'
        values: 4x25 10x2 4x12
      - series: 'db_client_connection_limit{job="shop", instance="web1", db_namespace="shop"}'
        values: 10x40
      - series: 'db_client_connection_pending_requests{job="shop", instance="web1", db_namespace="shop"}'
        values: 0x25 3x2 0x12
    alert_rule_test:
      - {alertname: RidethroughCommitsLost, eval_time: 28m, exp_alerts: []}
      - {alertname: RidethroughCommitsUnknown, eval_time: 28m, exp_alerts: []}
      - {alertname: RidethroughNoPrimary, eval_time: 28m, exp_alerts: []}
      - {alertname: RidethroughFormerPrimary, eval_time: 28m, exp_alerts: []}
      - {alertname: RidethroughCallsFailing, eval_time: 28m, exp_alerts: []}
      - {alertname: RidethroughPrimaryLost, eval_time: 28m, exp_alerts: []}
      - {alertname: RidethroughManyRetries, eval_time: 28m, exp_alerts: []}
      - {alertname: RidethroughPoolFull, eval_time: 28m, exp_alerts: []}

  - name: the first of commits_lost fires, and passes
    interval: 1m
    input_series:
      - series: 'ridethrough_commits_lost_total{job="shop", instance="web1", db_namespace="shop"}'
        values: 0x20 1x30
    alert_rule_test:
      - {alertname: RidethroughCommitsLost, eval_time: 20m, exp_alerts: []}
      - alertname: RidethroughCommitsLost
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: critical, job: shop, db_namespace: shop}
            exp_annotations: &RidethroughCommitsLost
              summary: Acknowledged commits are missing after a failover.
              remedy: Recover them from the old primary before it is rebuilt. A synchronous standby prevents this.
      - {alertname: RidethroughCommitsLost, eval_time: 40m, exp_alerts: []}

  - name: the first of commits_unknown fires, and passes
    interval: 1m
    input_series:
      - series: 'ridethrough_commits_unknown_total{job="shop", instance="web1", db_namespace="shop"}'
        values: 0x20 1x30
    alert_rule_test:
      - {alertname: RidethroughCommitsUnknown, eval_time: 20m, exp_alerts: []}
      - alertname: RidethroughCommitsUnknown
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: critical, job: shop, db_namespace: shop}
            exp_annotations: &RidethroughCommitsUnknown
              summary: The outcome of some commits is unknown.
              remedy: Pass each CommitUnknown's token to db.resolve() before its work is run again.
      - {alertname: RidethroughCommitsUnknown, eval_time: 40m, exp_alerts: []}

  - name: the first of primary_refused fires, and passes
    interval: 1m
    input_series:
      - series: 'ridethrough_primary_refused_total{job="shop", instance="web1", db_namespace="shop"}'
        values: 0x20 1x30
    alert_rule_test:
      - {alertname: RidethroughFormerPrimary, eval_time: 20m, exp_alerts: []}
      - alertname: RidethroughFormerPrimary
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: critical, job: shop, db_namespace: shop}
            exp_annotations: &RidethroughFormerPrimary
              summary: A former primary is writable again.
              remedy: Stop it before another client writes to it. ridethrough doctor names it.
      - {alertname: RidethroughFormerPrimary, eval_time: 40m, exp_alerts: []}

  - name: the first of primary_lost fires, and passes
    interval: 1m
    input_series:
      - series: 'ridethrough_primary_lost_total{job="shop", instance="web1", db_namespace="shop"}'
        values: 0x20 1x30
    alert_rule_test:
      - {alertname: RidethroughPrimaryLost, eval_time: 20m, exp_alerts: []}
      - alertname: RidethroughPrimaryLost
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: info, job: shop, db_namespace: shop}
            exp_annotations: &RidethroughPrimaryLost
              summary: The primary was lost, restarted or replaced.
              remedy: Run ridethrough doctor, to see that the cluster could survive it again.
      - {alertname: RidethroughPrimaryLost, eval_time: 40m, exp_alerts: []}

  - name: the first of calls_exhausted fires, and passes
    interval: 1m
    input_series:
      - series: 'ridethrough_calls_exhausted_total{job="shop", instance="web1", db_namespace="shop"}'
        values: 0x20 1x30
      - series: 'ridethrough_calls_past_deadline_total{job="shop", instance="web1", db_namespace="shop"}'
        values: 0x51
    alert_rule_test:
      - {alertname: RidethroughCallsFailing, eval_time: 20m, exp_alerts: []}
      - alertname: RidethroughCallsFailing
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, job: shop, db_namespace: shop}
            exp_annotations: &RidethroughCallsFailing
              summary: Calls ran out of retries or time.
              remedy: See the retries by reason and the pool's use, and check the timeouts with ridethrough doctor.
      - {alertname: RidethroughCallsFailing, eval_time: 40m, exp_alerts: []}

  - name: the first of calls_past_deadline fires, and passes
    interval: 1m
    input_series:
      - series: 'ridethrough_calls_past_deadline_total{job="shop", instance="web1", db_namespace="shop"}'
        values: 0x20 1x30
      - series: 'ridethrough_calls_exhausted_total{job="shop", instance="web1", db_namespace="shop"}'
        values: 0x51
    alert_rule_test:
      - {alertname: RidethroughCallsFailing, eval_time: 20m, exp_alerts: []}
      - alertname: RidethroughCallsFailing
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, job: shop, db_namespace: shop}
            exp_annotations: *RidethroughCallsFailing
      - {alertname: RidethroughCallsFailing, eval_time: 40m, exp_alerts: []}

  - name: commits lost or unknown before the first scrape
    interval: 1m
    input_series:
      - series: 'ridethrough_commits_lost_total{job="shop", instance="web1", db_namespace="shop"}'
        values: _x20 50x30
      - series: 'ridethrough_commits_unknown_total{job="shop", instance="web1", db_namespace="shop"}'
        values: _x20 1x30
    alert_rule_test:
      - alertname: RidethroughCommitsLost
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: critical, job: shop, db_namespace: shop}
            exp_annotations: *RidethroughCommitsLost
      - alertname: RidethroughCommitsUnknown
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: critical, job: shop, db_namespace: shop}
            exp_annotations: *RidethroughCommitsUnknown
      - {alertname: RidethroughCommitsLost, eval_time: 40m, exp_alerts: []}

  - name: a quick failover passes, and a long outage does not
    interval: 1m
    input_series:
      - series: 'ridethrough_primary_absence_seconds_total{job="shop", instance="web1", db_namespace="shop"}'
        values: 0x5 10x9 70+60x3 250x9
    alert_rule_test:
      - {alertname: RidethroughNoPrimary, eval_time: 6m, exp_alerts: []}
      - alertname: RidethroughNoPrimary
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: critical, job: shop, db_namespace: shop}
            exp_annotations: &RidethroughNoPrimary
              summary: Callers had no primary for over 45 s of the last two minutes.
              remedy: Run ridethrough doctor, and see why no standby was promoted.
      - {alertname: RidethroughNoPrimary, eval_time: 25m, exp_alerts: []}

  - name: lasting conflicts
    interval: 1m
    input_series:
      - series: 'ridethrough_transactions_total{job="shop", instance="web1", db_namespace="shop"}'
        values: 0+600x20
      - series: 'ridethrough_retries_total{job="shop", instance="web1", db_namespace="shop", ridethrough_retry_reason="conflict"}'
        values: 0+120x20
      - series: 'ridethrough_retries_total{job="shop", instance="web1", db_namespace="shop", ridethrough_retry_reason="connection_lost"}'
        values: 0x20
    alert_rule_test:
      - {alertname: RidethroughManyRetries, eval_time: 5m, exp_alerts: []}
      - alertname: RidethroughManyRetries
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: shop, db_namespace: shop, ridethrough_retry_reason: conflict}
            exp_annotations: &RidethroughManyRetries
              summary: There is more than one retry for every ten transactions.
              remedy: For conflicts, shorten transactions and lock rows in one order. Otherwise check the network.

  - name: waiting for a primary is no full pool, and waiting for a connection is
    interval: 1m
    input_series:
      - series: 'db_client_connection_count{job="shop", instance="web1", db_namespace="shop", db_client_connection_state="used"}'
        values: 0x10 10x10
      - series: 'db_client_connection_limit{job="shop", instance="web1", db_namespace="shop"}'
        values: 10x21
      - series: 'db_client_connection_pending_requests{job="shop", instance="web1", db_namespace="shop"}'
        values: 25x21
    alert_rule_test:
      - {alertname: RidethroughPoolFull, eval_time: 10m, exp_alerts: []}
      - alertname: RidethroughPoolFull
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, job: shop, db_namespace: shop}
            exp_annotations: &RidethroughPoolFull
              summary: Callers keep waiting for a connection from a full pool.
              remedy: Shorten transactions, or raise pool_size within what ridethrough doctor --processes allows.
