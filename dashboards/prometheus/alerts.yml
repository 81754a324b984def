groups:
  - name: outrider
    rules:
      - alert: OutriderUnreachable
        expr: up{job="outrider"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No API replica answers. Look at `serve status`.

      - alert: OutriderNoEngine
        expr: up{job="outrider"} == 1 unless on (job, instance) outrider_engine_up == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The API answers, but it has no engine that it can use. Look at `serve status` and the engines' logs.

      # Only while other API replicas have an engine. If none has, OutriderNoEngine fires.
      - alert: OutriderApiWithoutEngine
        expr: |
          count by (job, instance) (outrider_usable_engines == 0) and on (job, instance) outrider_engine_up == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} of the API replicas cannot use any engine. Look at `serve status`."

      - alert: OutriderRolloutFailed
        expr: max by (job, instance) (outrider_rollout_failed) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The last change failed to deploy. `serve status` gives the cause. Deploy a config that works.

      - alert: OutriderRolloutStuck
        expr: max by (job, instance) (outrider_rollout_in_progress) == 1
        for: 45m
        labels: {severity: warning}
        annotations:
          summary: A change has been deploying for 45 minutes. The cluster may have no room for the new replicas.

      - alert: OutriderRequestsFailing
        expr: |
          sum by (job, instance) (rate(outrider_finished_total{reason=~"error|timeout"}[5m]))
            / sum by (job, instance) (rate(outrider_finished_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests end in an error or a timeout."

      - alert: OutriderServerErrors
        expr: |
          sum by (job, instance) (rate(outrider_http_responses_total{route=~"/v1/.*|/generate", status=~"5.."}[5m]))
            / sum by (job, instance) (rate(outrider_http_responses_total{route=~"/v1/.*|/generate"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of responses have a 5xx status."

      - alert: OutriderOverloaded
        expr: |
          sum by (job, instance) (rate(outrider_http_responses_total{route=~"/v1/.*|/generate", status="429"}[5m]))
            / sum by (job, instance) (rate(outrider_http_responses_total{route=~"/v1/.*|/generate"}[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A full queue turns away {{ $value | humanizePercentage }} of requests. Raise max_engines."

      - alert: OutriderDroppingUploads
        expr: sum by (job, instance) (rate(outrider_uploads_dropped_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Uploads keep stalling or filling the memory for request bodies. Look for a faulty client.

      - alert: OutriderSlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (job, instance, le) (rate(outrider_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty waits over 5 s for its first token.

      - alert: OutriderEngineRestarting
        expr: sum by (job, instance) (increase(outrider_engine_restarts_total[30m])) > 1.5
        labels: {severity: warning}
        annotations:
          summary: Engines have restarted more than once in 30 minutes. Their replicas log each cause.

      - alert: OutriderPreempting
        expr: |
          sum by (job, instance) (rate(outrider_preemptions_total[5m]))
            / sum by (job, instance) (rate(outrider_queue_seconds_count[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The KV pool is too small for the load. Enlarge it, or lower max_running_requests.

      - alert: OutriderDraftRejected
        expr: |
          sum by (job, instance) (rate(outrider_drafts_accepted_total{position="1"}[15m]))
            / (sum by (job, instance) (rate(outrider_drafts_verified_total{position="1"}[15m])) > 1) < 0.1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of first drafts are accepted. The draft does not suit this model or traffic."
