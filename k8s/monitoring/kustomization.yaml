# A Prometheus and a Grafana for this deployment alone, set up from dashboards/.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../dashboards
  - prometheus.yaml
  - grafana.yaml
configMapGenerator:
  - name: prometheus
    behavior: merge
    files: [targets.yml]
