# promtool test rules alerts_test.yml
rule_files: [alerts.yml]

tests:
  - name: failed, a rise fires for ten minutes
    interval: 1m
    input_series:
      - series: batchsender_messages_failed_total{job="web", sender="events", channel="orders"}
        values: 0x19 1x20
    alert_rule_test:
      - { eval_time: 19m, alertname: BatchsenderMessagesGivenUp, exp_alerts: [] }
      - eval_time: 20m
        alertname: BatchsenderMessagesGivenUp
        exp_alerts: &given_up
          - exp_labels: { job: web, sender: events, channel: orders, severity: critical }
            exp_annotations:
              summary: events gave up messages of orders
              description: They went to on_failure, if there is one. The sender's log has the reason.
      - { eval_time: 28m, alertname: BatchsenderMessagesGivenUp, exp_alerts: *given_up }
      - { eval_time: 31m, alertname: BatchsenderMessagesGivenUp, exp_alerts: [] }

  - name: failed, a counter that first appears above zero fires
    interval: 1m
    input_series:
      - series: batchsender_messages_failed_total{job="web", sender="events", channel="orders"}
        values: _x20 3x20
    alert_rule_test:
      - { eval_time: 19m, alertname: BatchsenderMessagesGivenUp, exp_alerts: [] }
      - { eval_time: 20m, alertname: BatchsenderMessagesGivenUp, exp_alerts: *given_up }
      - { eval_time: 28m, alertname: BatchsenderMessagesGivenUp, exp_alerts: *given_up }
      - { eval_time: 31m, alertname: BatchsenderMessagesGivenUp, exp_alerts: [] }

  - name: failed, a restart is quiet until the counter rises again
    interval: 1m
    input_series:
      - series: batchsender_messages_failed_total{job="web", sender="events", channel="orders"}
        values: 3x19 0x4 3x5
    alert_rule_test:
      - { eval_time: 24m, alertname: BatchsenderMessagesGivenUp, exp_alerts: [] }
      - { eval_time: 25m, alertname: BatchsenderMessagesGivenUp, exp_alerts: *given_up }

  - name: failed, a gap between scrapes fires only if the counter rose in it
    interval: 1m
    input_series:
      - series: batchsender_messages_failed_total{job="web", sender="events", channel="orders"}
        values: 3x19 _x20 3x19 _x20 4x5
    alert_rule_test:
      - { eval_time: 40m, alertname: BatchsenderMessagesGivenUp, exp_alerts: [] }
      - { eval_time: 80m, alertname: BatchsenderMessagesGivenUp, exp_alerts: *given_up }

  - name: refused, a rise fires for ten minutes
    interval: 1m
    input_series:
      - series: batchsender_messages_refused_total{job="web", sender="events", channel="orders"}
        values: 0x19 1x20
    alert_rule_test:
      - { eval_time: 19m, alertname: BatchsenderMessagesRefused, exp_alerts: [] }
      - eval_time: 20m
        alertname: BatchsenderMessagesRefused
        exp_alerts: &refused
          - exp_labels: { job: web, sender: events, channel: orders, severity: critical }
            exp_annotations:
              summary: events refused messages of orders
              description: The sender was full or closed, so its callers got an exception.
      - { eval_time: 28m, alertname: BatchsenderMessagesRefused, exp_alerts: *refused }
      - { eval_time: 31m, alertname: BatchsenderMessagesRefused, exp_alerts: [] }

  - name: refused, a counter that first appears above zero fires
    interval: 1m
    input_series:
      - series: batchsender_messages_refused_total{job="web", sender="events", channel="orders"}
        values: _x20 3x20
    alert_rule_test:
      - { eval_time: 19m, alertname: BatchsenderMessagesRefused, exp_alerts: [] }
      - { eval_time: 20m, alertname: BatchsenderMessagesRefused, exp_alerts: *refused }
      - { eval_time: 28m, alertname: BatchsenderMessagesRefused, exp_alerts: *refused }
      - { eval_time: 31m, alertname: BatchsenderMessagesRefused, exp_alerts: [] }

  - name: refused, a restart is quiet until the counter rises again
    interval: 1m
    input_series:
      - series: batchsender_messages_refused_total{job="web", sender="events", channel="orders"}
        values: 3x19 0x4 3x5
    alert_rule_test:
      - { eval_time: 24m, alertname: BatchsenderMessagesRefused, exp_alerts: [] }
      - { eval_time: 25m, alertname: BatchsenderMessagesRefused, exp_alerts: *refused }

  - name: refused, a gap between scrapes fires only if the counter rose in it
    interval: 1m
    input_series:
      - series: batchsender_messages_refused_total{job="web", sender="events", channel="orders"}
        values: 3x19 _x20 3x19 _x20 4x5
    alert_rule_test:
      - { eval_time: 40m, alertname: BatchsenderMessagesRefused, exp_alerts: [] }
      - { eval_time: 80m, alertname: BatchsenderMessagesRefused, exp_alerts: *refused }

  - name: an old message in any instance fires after two minutes
    interval: 1m
    input_series:
      - series: batchsender_oldest_pending_seconds{job="web", sender="events", channel="orders", instance="a"}
        values: 0x4 90x4 0x4
      - series: batchsender_oldest_pending_seconds{job="web", sender="events", channel="orders", instance="b"}
        values: 0x14
    alert_rule_test:
      - { eval_time: 6m, alertname: BatchsenderDeliveryLate, exp_alerts: [] }
      - eval_time: 7m
        alertname: BatchsenderDeliveryLate
        exp_alerts:
          - exp_labels: { job: web, sender: events, channel: orders, severity: warning }
            exp_annotations:
              summary: events is 1m 30s behind on orders
              description: The destination is down or too slow. The buffer will fill if this lasts.
      - { eval_time: 10m, alertname: BatchsenderDeliveryLate, exp_alerts: [] }

  - name: the ages of instances are not added up
    interval: 1m
    input_series:
      - series: batchsender_oldest_pending_seconds{job="web", sender="events", channel="orders", instance="a"}
        values: 40x10
      - series: batchsender_oldest_pending_seconds{job="web", sender="events", channel="orders", instance="b"}
        values: 40x10
    alert_rule_test:
      - { eval_time: 10m, alertname: BatchsenderDeliveryLate, exp_alerts: [] }

  - name: one retry in five fires after a quarter of an hour
    interval: 1m
    input_series:
      - series: batchsender_messages_sent_total{job="web", sender="events", channel="orders"}
        values: 0+100x30
      - series: batchsender_messages_retried_total{job="web", sender="events", channel="orders"}
        values: 0+20x30
    alert_rule_test:
      - { eval_time: 14m, alertname: BatchsenderManyRetries, exp_alerts: [] }
      - eval_time: 17m
        alertname: BatchsenderManyRetries
        exp_alerts: &retries
          - exp_labels: { job: web, sender: events, channel: orders, severity: warning }
            exp_annotations:
              summary: events keeps retrying messages of orders
              description: There is more than one retry for every ten messages sent. Look for throttling.

  - name: retries with nothing sent fire
    interval: 1m
    input_series:
      - series: batchsender_messages_sent_total{job="web", sender="events", channel="orders"}
        values: 0x30
      - series: batchsender_messages_retried_total{job="web", sender="events", channel="orders"}
        values: 0+1x30
    alert_rule_test:
      - { eval_time: 17m, alertname: BatchsenderManyRetries, exp_alerts: *retries }

  - name: one retry in twenty is quiet
    interval: 1m
    input_series:
      - series: batchsender_messages_sent_total{job="web", sender="events", channel="orders"}
        values: 0+100x30
      - series: batchsender_messages_retried_total{job="web", sender="events", channel="orders"}
        values: 0+5x30
    alert_rule_test:
      - { eval_time: 30m, alertname: BatchsenderManyRetries, exp_alerts: [] }

  - name: an idle channel is quiet
    interval: 1m
    input_series:
      - series: batchsender_messages_sent_total{job="web", sender="events", channel="orders"}
        values: 7x30
      - series: batchsender_messages_retried_total{job="web", sender="events", channel="orders"}
        values: 7x30
    alert_rule_test:
      - { eval_time: 30m, alertname: BatchsenderManyRetries, exp_alerts: [] }

  - name: a long wait fires once for two workers, and ends with it
    interval: 1m
    input_series:
      - series: batchsender_queue_oldest_pending_seconds{job="mail", instance="a", worker="worker", channel="orders"}
        values: 200 600x9 0x5
      - series: batchsender_queue_oldest_pending_seconds{job="mail", instance="b", worker="worker", channel="orders"}
        values: 200 600x9 0x5
    alert_rule_test:
      - { eval_time: 4m, alertname: BatchsenderQueueLate, exp_alerts: [] }
      - eval_time: 8m
        alertname: BatchsenderQueueLate
        exp_alerts:
          - exp_labels: { job: mail, worker: worker, channel: orders, severity: warning }
            exp_annotations:
              summary: Messages of orders have waited 10m 0s
              description: The workers are too few, stuck, or paused by an outage.
      - { eval_time: 12m, alertname: BatchsenderQueueLate, exp_alerts: [] }

  - name: a backlog that grows fires until it is level
    interval: 1m
    input_series:
      - series: batchsender_queue_pending_messages{job="mail", instance="a", worker="worker", channel="orders"}
        values: 0+200x60 12000x60
    alert_rule_test:
      - eval_time: 50m
        alertname: BatchsenderQueueGrowing
        exp_alerts:
          - exp_labels: { job: mail, worker: worker, channel: orders, severity: warning }
            exp_annotations:
              summary: The backlog of orders keeps growing
              description: It has stayed over 1,000 messages above its peak of half an hour ago.
      - { eval_time: 110m, alertname: BatchsenderQueueGrowing, exp_alerts: [] }

  - name: a burst, and a second worker that reports the same backlog, are quiet
    interval: 1m
    input_series:
      - series: batchsender_queue_pending_messages{job="mail", instance="a", worker="worker", channel="orders"}
        values: 5000x44 90000x3 5000x30
      - series: batchsender_queue_pending_messages{job="mail", instance="b", worker="worker", channel="orders"}
        values: _x30 5000x50
    alert_rule_test:
      - { eval_time: 47m, alertname: BatchsenderQueueGrowing, exp_alerts: [] }
      - { eval_time: 60m, alertname: BatchsenderQueueGrowing, exp_alerts: [] }

  - name: failed messages fire across a restart, until they are retried
    interval: 1m
    input_series:
      - series: batchsender_queue_failed_messages{job="mail", instance="a", worker="worker", channel="orders"}
        values: 0 3 3 stale _ 3 0
      - series: batchsender_queue_failed_messages{job="mail", instance="b", worker="worker", channel="orders"}
        values: 0 3 3 stale _ 3 0
    alert_rule_test:
      - { eval_time: 0m, alertname: BatchsenderFailedMessagesWait, exp_alerts: [] }
      - eval_time: 4m
        alertname: BatchsenderFailedMessagesWait
        exp_alerts:
          - exp_labels: { job: mail, worker: worker, channel: orders, severity: critical }
            exp_annotations:
              summary: orders has 3 failed message(s)
              description: See them with batchsender peek --failed. Then retry or purge them.
      - { eval_time: 6m, alertname: BatchsenderFailedMessagesWait, exp_alerts: [] }

  - name: many releases fire, and a few do not
    interval: 1m
    input_series:
      - series: batchsender_worker_messages_handled_total{job="mail", instance="a", worker="worker", channel="orders"}
        values: 0+100x60
      - series: batchsender_worker_messages_released_total{job="mail", instance="a", worker="worker", channel="orders"}
        values: 0+20x20 405+5x40
    alert_rule_test:
      - eval_time: 18m
        alertname: BatchsenderHandlingFails
        exp_alerts:
          - exp_labels: { job: mail, worker: worker, channel: orders, severity: warning }
            exp_annotations:
              summary: worker keeps giving back messages of orders
              description: It gives back more than one for every ten that it handles. Its log has the reason.
      - { eval_time: 55m, alertname: BatchsenderHandlingFails, exp_alerts: [] }

  - name: an unread backlog fires only when no worker can read it
    interval: 1m
    input_series:
      - series: batchsender_queue_unread_channels{job="mail", instance="a", worker="worker", channel="orders"}
        values: 1x40
      - series: batchsender_queue_unread_channels{job="mail", instance="b", worker="worker", channel="orders"}
        values: 0x20 1x20
    alert_rule_test:
      - { eval_time: 20m, alertname: BatchsenderBacklogUnknown, exp_alerts: [] }
      - eval_time: 38m
        alertname: BatchsenderBacklogUnknown
        exp_alerts:
          - exp_labels: { job: mail, worker: worker, channel: orders, severity: warning }
            exp_annotations:
              summary: No worker can read the backlog of orders
              description: The queue is down or refuses, so the other alerts on it cannot fire.

  - name: a job that keeps failing fires, and one that only asks to wait does not
    interval: 1m
    input_series:
      - series: batchsender_job_attempts_total{job="shop", instance="a", worker="jobs-worker", exported_job="charge", outcome="succeeded"}
        values: 0+10x60
      - series: batchsender_job_attempts_total{job="shop", instance="a", worker="jobs-worker", exported_job="charge", outcome="failed"}
        values: 0+5x20 100x40
      - series: batchsender_job_attempts_total{job="shop", instance="a", worker="jobs-worker", exported_job="poll", outcome="succeeded"}
        values: 0+1000x60
      - series: batchsender_job_attempts_total{job="shop", instance="a", worker="jobs-worker", exported_job="poll", outcome="failed"}
        values: 0+10x60
      - series: batchsender_job_attempts_total{job="shop", instance="a", worker="jobs-worker", exported_job="poll", outcome="retry_later"}
        values: 0+5000x60
    alert_rule_test:
      - eval_time: 18m
        alertname: BatchsenderJobFails
        exp_alerts:
          - exp_labels: { job: shop, worker: jobs-worker, exported_job: charge, severity: warning }
            exp_annotations:
              summary: Job charge keeps failing
              description: More than one attempt in ten fails. The worker's log has the reasons.
      - { eval_time: 40m, alertname: BatchsenderJobFails, exp_alerts: [] }

  - name: a long pause in any worker fires, and a short one does not
    interval: 1m
    input_series:
      - series: batchsender_job_paused{job="shop", instance="a", worker="jobs-worker", exported_job="charge"}
        values: 1x2 0x5 1x10
      - series: batchsender_job_paused{job="shop", instance="b", worker="jobs-worker", exported_job="charge"}
        values: 0x20
    alert_rule_test:
      - { eval_time: 6m, alertname: BatchsenderJobPaused, exp_alerts: [] }
      - eval_time: 16m
        alertname: BatchsenderJobPaused
        exp_alerts:
          - exp_labels: { job: shop, worker: jobs-worker, exported_job: charge, severity: warning }
            exp_annotations:
              summary: Job charge is paused
              description: Its attempts failed many times in a row, so only probes run until one succeeds.
