# A model that has no draft learns one from its traffic, on one GPU. Read docs/learning.md on privacy first.
#   serve run configs/learn.yaml      or, on a running cluster,      serve deploy configs/learn.yaml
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
      model: HuggingFaceTB/SmolLM2-360M-Instruct
      # served_model_name: chat  # a name for clients that stays the same when the model changes
      device: cuda
      speculative_learn: true
      speculative_learn_dir: ~/.cache/outrider/drafts/smollm2-360m  # with several nodes, use a shared volume
    deployments:
      - name: engine
        max_surge_percent: 0  # make it 100 if a GPU is spare, so that the old engine serves until the new one can
