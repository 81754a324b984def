# gpt-oss-120b on two GPUs of 80 GB, with its experts in MXFP4 and 64 whole ones a rank.
# Not run: `outrider plan` says that it fits, but this model has not been served, nor any on several GPUs.
#   serve run configs/gpt-oss-120b.yaml      or, on a running cluster,      serve deploy configs/gpt-oss-120b.yaml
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
      model: openai/gpt-oss-120b  # its chat template selects Harmony for tool calls and reasoning
      # served_model_name: chat  # a name for clients that stays the same when the model changes
      device: cuda
      tp_size: 2
      ep_size: 2
      speculative_algorithm: ngram
    deployments:
      - name: engine
        max_surge_percent: 0  # with twice the GPUs, 100 keeps the old engine serving during a change
