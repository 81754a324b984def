# The default model and its bundled draft, on a CPU.
#   serve run configs/cpu.yaml      or, on a running cluster,      serve deploy configs/cpu.yaml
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
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      # served_model_name: chat  # a name for clients that stays the same when the model changes
      device: cpu
    deployments:
      - name: engine
        max_surge_percent: 100  # old engines serve until new ones can, and go on if those fail
