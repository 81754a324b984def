# What every overlay shares. It names no model: apply an overlay.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: outrider
resources:
  - namespace.yaml
  - models.yaml
  - rayservice.yaml
  - network-policy.yaml
  - ../monitoring  # drop this line if you have a Prometheus and a Grafana
images:
  - name: outrider
    newName: outrider  # where you pushed it
    newTag: 0.1.0
