# Qwen3-32B split over four GPUs, with n-gram drafts. The ranks share a node if one has room.
#   serve run configs/tp.yaml      or, on a running cluster,      serve deploy configs/tp.yaml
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
      model: Qwen/Qwen3-32B
      # served_model_name: chat  # a name for clients that stays the same when the model changes
      device: cuda
      tp_size: 4
      speculative_algorithm: ngram
    deployments:
      - name: engine
        max_surge_percent: 0  # with twice the GPUs, 100 keeps the old engine serving during a change
