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
