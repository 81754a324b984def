# The default model and its bundled draft, on one GPU an engine. A second engine starts under load, if a GPU is free.
#   serve run configs/gpu.yaml      or, on a running cluster,      serve deploy configs/gpu.yaml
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
      device: cuda
      max_running_requests: 128
      min_engines: 1
      max_engines: 2
