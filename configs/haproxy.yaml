# Many fast streams: the default model on one GPU, with four API replicas behind HAProxy.
# Ray must be started with this variable on every node. HAProxy's metrics port then listens on every interface.
#   RAY_SERVE_ENABLE_HA_PROXY=1 serve run configs/haproxy.yaml
http_options:
  host: 127.0.0.1  # with several nodes, 0.0.0.0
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
      max_running_requests: 256
      min_api_replicas: 4  # each keeps about one core busy
