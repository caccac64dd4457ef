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

  # Each worker reports the whole backlog of its queue, so these rules take the maximum, not the sum.
  - name: batchsender-workers
    rules:
      - alert: BatchsenderQueueLate
        expr: max by (job, worker, channel) (batchsender_queue_oldest_pending_seconds) > 300
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Messages of {{ $labels.channel }} have waited {{ $value | humanizeDuration }}"
          description: The workers are too few, stuck, or paused by an outage.

      # This one also serves a service that cannot tell the age of its messages.
      - alert: BatchsenderQueueGrowing
        expr: |
          max by (job, worker, channel) (min_over_time(batchsender_queue_pending_messages[15m]))
          > 1000 + max by (job, worker, channel) (
            max_over_time(batchsender_queue_pending_messages[15m] offset 30m)
          )
        labels:
          severity: warning
        annotations:
          summary: "The backlog of {{ $labels.channel }} keeps growing"
          description: It has stayed over 1,000 messages above its peak of half an hour ago.

      # last_over_time() keeps the alert firing while the workers restart.
      - alert: BatchsenderFailedMessagesWait
        expr: max by (job, worker, channel) (last_over_time(batchsender_queue_failed_messages[5m])) > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.channel }} has {{ $value }} failed message(s)"
          description: See them with batchsender peek --failed. Then retry or purge them.

      - alert: BatchsenderHandlingFails
        expr: |
          sum by (job, worker, channel) (rate(batchsender_worker_messages_released_total[5m]))
          > 0.1 * sum by (job, worker, channel) (rate(batchsender_worker_messages_handled_total[5m]))
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.worker }} keeps giving back messages of {{ $labels.channel }}"
          description: It gives back more than one for every ten that it handles. Its log has the reason.

      # The many channels under _other can take long to read, with nothing wrong.
      - alert: BatchsenderBacklogUnknown
        expr: min by (job, worker, channel) (batchsender_queue_unread_channels{channel!="_other"}) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "No worker can read the backlog of {{ $labels.channel }}"
          description: The queue is down or refuses, so the other alerts on it cannot fire.

  # Prometheus keeps the label job for the target, and stores the job's name as exported_job.
  - name: batchsender-jobs
    rules:
      # A job that raises RetryLater has not failed, so those attempts count on neither side.
      - alert: BatchsenderJobFails
        expr: |
          sum by (job, worker, exported_job) (
            rate(batchsender_job_attempts_total{outcome=~"failed|rejected|deferred"}[10m])
          )
          > 0.1 * sum by (job, worker, exported_job) (
            rate(batchsender_job_attempts_total{outcome!="retry_later"}[10m])
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Job {{ $labels.exported_job }} keeps failing"
          description: More than one attempt in ten fails. The worker's log has the reasons.

      - alert: BatchsenderJobPaused
        expr: max by (job, worker, exported_job) (batchsender_job_paused) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Job {{ $labels.exported_job }} is paused"
          description: Its attempts failed many times in a row, so only probes run until one succeeds.
