# Qwen3-8B with a DFlash draft, on one GPU an engine. A second engine starts under load, if a GPU is free.
#   serve run configs/qwen3-8b-dflash.yaml      or, on a running cluster,      serve deploy configs/qwen3-8b-dflash.yaml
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
      model: Qwen/Qwen3-8B
      # served_model_name: chat  # a name for clients that stays the same when the model changes
      speculative_draft_model_path: z-lab/Qwen3-8B-DFlash-b16
      device: cuda
      max_engines: 2
      max_api_replicas: 4
    deployments:
      - name: engine
        max_surge_percent: 100  # old engines serve until new ones can; make it 0 if no GPU is spare
