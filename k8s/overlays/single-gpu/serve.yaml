apiVersion: ray.io/v1
kind: RayService
metadata:
  name: outrider
spec:
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}
    logging_config: {enable_access_log: false}
    applications:
      - name: outrider
        route_prefix: /
        import_path: raydeploy.app:build
        args:  # the flags of `outrider serve`
          model: Qwen/Qwen3-8B
          # served_model_name: chat  # a name for clients that stays the same when the model changes
          device: cuda
          speculative_draft_model_path: RedHatAI/Qwen3-8B-speculator.eagle3
          # speculative_learn: true  # train the draft on the traffic; read docs/learning.md on privacy first
          # speculative_learn_dir: /models/learned/qwen3-8b  # on the volume that all pods share
          max_engines: 2
          min_api_replicas: 2
          max_api_replicas: 4
        deployments:
          - name: api
            ray_actor_options:  # these replace the application's own, so its variables are repeated
              num_cpus: 0
              resources: {api: 1}
              runtime_env:
                env_vars:
                  RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD: "0"
                  RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
          - name: engine
            max_surge_percent: 100  # old engines serve until new ones can; make it 0 if no GPU is spare
