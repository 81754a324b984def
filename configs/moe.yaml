# Qwen3-235B-A22B on eight GPUs: four attention groups of two ranks, and 16 whole experts a rank.
#   serve run configs/moe.yaml      or, on a running cluster,      serve deploy configs/moe.yaml
http_options:
  host: 127.0.0.1  # Serve's own default is every interface
  port: 8000

logging_config:
  enable_access_log: false

applications:
  - name: outrider
    route_prefix: /
    import_path: raydeploy.app:build
    args:  # the flags of `outrider serve`
      model: Qwen/Qwen3-235B-A22B
      # served_model_name: chat  # a name for clients that stays the same when the model changes
      device: cuda
      tp_size: 8
      dp_size: 4
      enable_dp_attention: true
      ep_size: 8
      max_running_requests: 256  # 64 a group
      speculative_algorithm: ngram
    deployments:
      - name: engine
        max_surge_percent: 0  # with twice the GPUs, 100 keeps the old engine serving during a change
