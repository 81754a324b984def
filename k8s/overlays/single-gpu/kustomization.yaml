# Qwen3-8B, on one GPU of 40 GB or more an engine.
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
          requests: {cpu: "6", memory: 49Gi, nvidia.com/gpu: 1}  # includes 1 GiB a shard for the standby
          limits: {cpu: "6", memory: 49Gi, nvidia.com/gpu: 1}
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/tolerations
        value:
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
