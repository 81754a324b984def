# GLM-5.2-FP8 on eight GPUs of 141 GB: an attention group and 32 whole experts a rank, with its own MTP layer as the draft.
# Not run: `outrider plan` says that it fits, but this model has not been served, nor any on several GPUs.
#   serve run configs/glm-5.2-fp8.yaml      or, on a running cluster,      serve deploy configs/glm-5.2-fp8.yaml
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
      model: zai-org/GLM-5.2-FP8
      # served_model_name: chat  # a name for clients that stays the same when the model changes
      device: cuda
      tp_size: 8
      dp_size: 8
      enable_dp_attention: true  # otherwise every rank would hold the same KV
      ep_size: 8
      mem_fraction_static: 0.93
      kv_cache_dtype: fp8_e4m3
      context_length: 131072
    deployments:
      - name: engine
        max_surge_percent: 0  # with twice the GPUs, 100 keeps the old engine serving during a change
