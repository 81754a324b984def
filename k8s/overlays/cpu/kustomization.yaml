# The default model and its bundled draft, on four cores an engine.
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
          requests: {cpu: "4", memory: 9Gi}  # includes 1 GiB a shard for the standby
          limits: {cpu: "4", memory: 9Gi}
