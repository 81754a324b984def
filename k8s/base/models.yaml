# The Hugging Face cache. Pods on every node share it, so a model is downloaded once and outlives an upgrade.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: outrider-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 200Gi
