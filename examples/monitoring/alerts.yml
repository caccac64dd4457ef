# Name this file under rule_files in prometheus.yml.
groups:
  - name: batchsender
    rules:
      # increase() misses what a counter held when it was first scraped, and what it gained in a
      # gap between scrapes. The second half of this rule and of the next catches both.
      - alert: BatchsenderMessagesGivenUp
        expr: |
          group by (job, sender, channel) (
            increase(batchsender_messages_failed_total[10m]) > 0
            or (
              last_over_time(batchsender_messages_failed_total[10m]) > 0
              unless last_over_time(batchsender_messages_failed_total[10m])
                == last_over_time(batchsender_messages_failed_total[1d] offset 10m)
            )
          )
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.sender }} gave up messages of {{ $labels.channel }}"
          description: They went to on_failure, if there is one. The sender's log has the reason.

      - alert: BatchsenderMessagesRefused
        expr: |
          group by (job, sender, channel) (
            increase(batchsender_messages_refused_total[10m]) > 0
            or (
              last_over_time(batchsender_messages_refused_total[10m]) > 0
              unless last_over_time(batchsender_messages_refused_total[10m])
                == last_over_time(batchsender_messages_refused_total[1d] offset 10m)
            )
          )
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.sender }} refused messages of {{ $labels.channel }}"
          description: The sender was full or closed, so its callers got an exception.

      - alert: BatchsenderDeliveryLate
        expr: max by (job, sender, channel) (batchsender_oldest_pending_seconds) > 60
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.sender }} is {{ $value | humanizeDuration }} behind on {{ $labels.channel }}"
          description: The destination is down or too slow. The buffer will fill if this lasts.

      - alert: BatchsenderManyRetries
        expr: |
          sum by (job, sender, channel) (rate(batchsender_messages_retried_total[5m]))
          > 0.1 * sum by (job, sender, channel) (rate(batchsender_messages_sent_total[5m]))
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.sender }} keeps retrying messages of {{ $labels.channel }}"
          description: There is more than one retry for every ten messages sent. Look for throttling.
