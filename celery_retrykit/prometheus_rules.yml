# Alert rules for retrykit's metrics. The gauges describe the whole deployment, so each takes the max over workers.
groups:
  - name: retrykit
    rules:
      - alert: RetrykitJobsAreGivingUp
        expr: max(retrykit_failed_jobs) > 0 and delta(max(retrykit_failed_jobs)[15m:1m]) > 0
        labels: {severity: warning}
        annotations: {summary: "Jobs are giving up; {{ $value }} are failed."}
      - alert: RetrykitFailedJobsWait
        expr: max(retrykit_failed_jobs) > 0
        for: 6h
        labels: {severity: info}
        annotations: {summary: "{{ $value }} failed jobs wait for a person."}
      - alert: RetrykitJobsAreLate
        expr: max(retrykit_lateness_seconds) > 60
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "Waiting jobs are {{ $value }} s overdue. Is the broker up?"}
      - alert: RetrykitBreakerStaysOpen
        expr: max by (name) (max_over_time(retrykit_breakers{state="open"}[1m])) > 0 and on () max(retrykit_held_jobs) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The breaker {{ $labels.name }} stays open."}
      - alert: RetrykitRequeuePaused
        expr: max(retrykit_paused_batches) > 0
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "A requeue has braked, and waits for a person."}
      - alert: RetrykitPauseForgotten
        expr: max(retrykit_pauses) > 0
        for: 12h
        labels: {severity: info}
        annotations: {summary: "Tasks have been paused for 12 hours."}
      - alert: RetrykitSilent
        expr: absent(retrykit_waiting_jobs)
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "No worker reports, or none can reach the stores."}
