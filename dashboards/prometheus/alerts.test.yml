# promtool test rules alerts.test.yml
# In each test the alert must fire for the instance "bad" and for no other.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a deployment that stops answering, but not one that misses a scrape
    interval: 1m
    input_series:
      - {series: 'up{job="outrider", instance="bad"}', values: 1 0 0 0}
      - {series: 'up{job="outrider", instance="blip"}', values: 1 1 1 0}
      - {series: 'up{job="other", instance="other"}', values: 0 0 0 0}
    alert_rule_test:
      - alertname: OutriderUnreachable
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: outrider, instance: bad}
            exp_annotations:
              summary: No API replica answers. Look at `serve status`.

  - name: every engine down or gone, but not one of two, nor a short restart
    interval: 1m
    input_series:
      - {series: 'up{job="outrider", instance="bad"}', values: 1x5}
      - {series: 'outrider_engine_up{job="outrider", instance="bad", replica="a"}', values: 1 0 0 stale}
      - {series: 'up{job="outrider", instance="half"}', values: 1x5}
      - {series: 'outrider_engine_up{job="outrider", instance="half", replica="a"}', values: 0x5}
      - {series: 'outrider_engine_up{job="outrider", instance="half", replica="b"}', values: 1x5}
      - {series: 'up{job="outrider", instance="restarting"}', values: 1x5}
      - {series: 'outrider_engine_up{job="outrider", instance="restarting", replica="a"}', values: 1 1 1 0}
      - {series: 'up{job="outrider", instance="unreachable"}', values: 0x5}
    alert_rule_test:
      - alertname: OutriderNoEngine
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: outrider, instance: bad}
            exp_annotations:
              summary: The API answers, but it has no engine that it can use. Look at `serve status` and the engines' logs.

  - name: some API replicas without an engine, but not a short gap, nor all of them, which has its own alert
    interval: 1m
    input_series:
      - {series: 'outrider_usable_engines{instance="bad", replica="a"}', values: 1 0 0 0}
      - {series: 'outrider_usable_engines{instance="bad", replica="b"}', values: 1x3}
      - {series: 'outrider_engine_up{instance="bad", replica="e"}', values: 1x3}
      - {series: 'outrider_usable_engines{instance="changing", replica="a"}', values: 1 1 1 0}
      - {series: 'outrider_engine_up{instance="changing", replica="e"}', values: 1x3}
      - {series: 'outrider_usable_engines{instance="down", replica="a"}', values: 0x3}
      - {series: 'outrider_engine_up{instance="down", replica="e"}', values: 0x3}
    alert_rule_test:
      - alertname: OutriderApiWithoutEngine
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: 1 of the API replicas cannot use any engine. Look at `serve status`.

  - name: a failed change, once for all replicas and without traffic, but not one that was mended
    interval: 1m
    input_series:
      - {series: 'outrider_rollout_failed{instance="bad", replica="a"}', values: 0 0 1 1}
      - {series: 'outrider_rollout_failed{instance="bad", replica="b"}', values: 0 0 1 1}
      - {series: 'outrider_rollout_failed{instance="mended", replica="a"}', values: 1 1 1 0}
    alert_rule_test:
      - alertname: OutriderRolloutFailed
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: The last change failed to deploy. `serve status` gives the cause. Deploy a config that works.

  - name: a change that never ends, even if the reporting replica is replaced, but not a slow one
    interval: 1m
    input_series:
      - {series: 'outrider_rollout_in_progress{instance="bad", replica="a"}', values: 1x20 stale}
      - {series: 'outrider_rollout_in_progress{instance="bad", replica="b"}', values: _x20 1x30}
      - {series: 'outrider_rollout_in_progress{instance="slow", replica="a"}', values: 0x20 1x30}
    alert_rule_test:
      - alertname: OutriderRolloutStuck
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: A change has been deploying for 45 minutes. The cluster may have no room for the new replicas.

  - name: errors and timeouts, but not clients that leave, nor an idle server
    interval: 1m
    input_series:
      - {series: 'outrider_finished_total{instance="bad", reason="stop"}', values: 0+92x10}
      - {series: 'outrider_finished_total{instance="bad", reason="error"}', values: 0+4x10}
      - {series: 'outrider_finished_total{instance="bad", reason="timeout"}', values: 0+4x10}
      - {series: 'outrider_finished_total{instance="left", reason="abort"}', values: 0+96x10}
      - {series: 'outrider_finished_total{instance="left", reason="error"}', values: 0+4x10}
      - {series: 'outrider_finished_total{instance="idle", reason="error"}', values: 7x10}
    alert_rule_test:
      - alertname: OutriderRequestsFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: 8% of requests end in an error or a timeout.

  - name: 5xx from the routes that generate, but not 4xx, nor from probes
    interval: 1m
    input_series:
      - {series: 'outrider_http_responses_total{instance="bad", route="/v1/completions", status="200"}', values: 0+90x10}
      - {series: 'outrider_http_responses_total{instance="bad", route="/generate", status="503"}', values: 0+10x10}
      - {series: 'outrider_http_responses_total{instance="bad", route="/health", status="200"}', values: 0+900x10}
      - {series: 'outrider_http_responses_total{instance="good", route="/generate", status="400"}', values: 0+96x10}
      - {series: 'outrider_http_responses_total{instance="good", route="/generate", status="500"}', values: 0+4x10}
      - {series: 'outrider_http_responses_total{instance="good", route="/health", status="503"}', values: 0+90x10}
    alert_rule_test:
      - alertname: OutriderServerErrors
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: 10% of responses have a 5xx status.

  - name: lasting 429s, but not a burst
    interval: 1m
    input_series:
      - {series: 'outrider_http_responses_total{instance="bad", route="/generate", status="200"}', values: 0+98x15}
      - {series: 'outrider_http_responses_total{instance="bad", route="/generate", status="429"}', values: 0+2x15}
      - {series: 'outrider_http_responses_total{instance="burst", route="/generate", status="200"}', values: 0+98x15}
      - {series: 'outrider_http_responses_total{instance="burst", route="/generate", status="429"}', values: 0x12 500x2}
    alert_rule_test:
      - alertname: OutriderOverloaded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: A full queue turns away 2% of requests. Raise max_engines.

  - name: uploads that keep being dropped, but not a few, nor one burst
    interval: 1m
    input_series:
      - {series: 'outrider_uploads_dropped_total{instance="bad", reason="timeout"}', values: 0+5x15}
      - {series: 'outrider_uploads_dropped_total{instance="bad", reason="memory"}', values: 0+5x15}
      - {series: 'outrider_uploads_dropped_total{instance="few", reason="timeout"}', values: 0+2x15}
      - {series: 'outrider_uploads_dropped_total{instance="burst", reason="memory"}', values: 0x12 200x2}
    alert_rule_test:
      - alertname: OutriderDroppingUploads
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: Uploads keep stalling or filling the memory for request bodies. Look for a faulty client.

  - name: a slow tail of a tenth, but not of a fiftieth
    interval: 1m
    input_series:
      - {series: 'outrider_first_token_seconds_bucket{instance="bad", le="5"}', values: 0+90x15}
      - {series: 'outrider_first_token_seconds_bucket{instance="bad", le="10"}', values: 0+100x15}
      - {series: 'outrider_first_token_seconds_bucket{instance="bad", le="+Inf"}', values: 0+100x15}
      - {series: 'outrider_first_token_seconds_bucket{instance="good", le="5"}', values: 0+98x15}
      - {series: 'outrider_first_token_seconds_bucket{instance="good", le="10"}', values: 0+100x15}
      - {series: 'outrider_first_token_seconds_bucket{instance="good", le="+Inf"}', values: 0+100x15}
    alert_rule_test:
      - alertname: OutriderSlowFirstToken
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: One request in twenty waits over 5 s for its first token.

  - name: two restarts, but not one, nor a scale-down that takes old ones away
    interval: 1m
    input_series:
      - {series: 'outrider_engine_restarts_total{instance="bad", replica="a"}', values: 0x10 1x20}
      - {series: 'outrider_engine_restarts_total{instance="bad", replica="b"}', values: 0x20 1x10}
      - {series: 'outrider_engine_restarts_total{instance="once", replica="a"}', values: 0x10 1x20}
      - {series: 'outrider_engine_restarts_total{instance="shrunk", replica="a"}', values: 5x30}
      - {series: 'outrider_engine_restarts_total{instance="shrunk", replica="b"}', values: 5x10 stale}
    alert_rule_test:
      - alertname: OutriderEngineRestarting
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: Engines have restarted more than once in 30 minutes. Their replicas log each cause.

  - name: a preemption for one request in five, but not one in twenty
    interval: 1m
    input_series:
      - {series: 'outrider_preemptions_total{instance="bad"}', values: 0+20x20}
      - {series: 'outrider_queue_seconds_count{instance="bad"}', values: 0+100x20}
      - {series: 'outrider_preemptions_total{instance="good"}', values: 0+5x20}
      - {series: 'outrider_queue_seconds_count{instance="good"}', values: 0+100x20}
    alert_rule_test:
      - alertname: OutriderPreempting
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: The KV pool is too small for the load. Enlarge it, or lower max_running_requests.

  - name: first drafts that fail, but not later ones, nor too few to judge
    interval: 1m
    input_series:
      - {series: 'outrider_drafts_verified_total{instance="bad", position="1"}', values: 0+1000x45}
      - {series: 'outrider_drafts_accepted_total{instance="bad", position="1"}', values: 0+20x45}
      - {series: 'outrider_drafts_verified_total{instance="good", position="1"}', values: 0+1000x45}
      - {series: 'outrider_drafts_accepted_total{instance="good", position="1"}', values: 0+150x45}
      - {series: 'outrider_drafts_verified_total{instance="good", position="2"}', values: 0+1000x45}
      - {series: 'outrider_drafts_accepted_total{instance="good", position="2"}', values: 0x45}
      - {series: 'outrider_drafts_verified_total{instance="quiet", position="1"}', values: 0+10x45}
      - {series: 'outrider_drafts_accepted_total{instance="quiet", position="1"}', values: 0x45}
    alert_rule_test:
      - alertname: OutriderDraftRejected
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: info, instance: bad}
            exp_annotations:
              summary: Only 2% of first drafts are accepted. The draft does not suit this model or traffic.
