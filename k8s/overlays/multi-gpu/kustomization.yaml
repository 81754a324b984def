# Qwen3-32B, on four GPUs of one node an engine.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  - path: serve.yaml
  - target: {kind: RayService}
    patch: |
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
        value:
          requests: {cpu: "16", memory: 196Gi, nvidia.com/gpu: 4}  # includes 1 GiB a shard for the standby
          limits: {cpu: "16", memory: 196Gi, nvidia.com/gpu: 4}
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/tolerations
        value:
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
