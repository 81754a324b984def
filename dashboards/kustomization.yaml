# These files as ConfigMaps, for k8s/monitoring. Kustomize reads no file outside a kustomization's own folder.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: prometheus
    files: [prometheus/prometheus.yml, prometheus/alerts.yml]
  - name: grafana-data-source
    files: [grafana/provisioning/datasources/outrider.yaml]
  - name: grafana-provider
    files: [grafana/provisioning/dashboards/outrider.yaml]
  - name: grafana-dashboards
    files: [grafana/json/cluster.json, grafana/json/serving.json, grafana/json/speculation.json]
