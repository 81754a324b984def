# Qwen3-32B in FP8 on one GPU of 80 GB, with n-gram drafts. The checkpoint's config gives the weights' format.
#   serve run configs/fp8.yaml      or, on a running cluster,      serve deploy configs/fp8.yaml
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
      model: Qwen/Qwen3-32B-FP8
      # served_model_name: chat  # a name for clients that stays the same when the model changes
      device: cuda
      kv_cache_dtype: fp8_e4m3  # twice as many tokens in the KV pool
      speculative_algorithm: ngram
    deployments:
      - name: engine
        max_surge_percent: 0  # with a spare GPU, 100 keeps the old engine serving during a change
