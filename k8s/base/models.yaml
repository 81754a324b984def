# The Hugging Face and Triton caches. Pods on every node share them, so their contents outlive an upgrade.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: outrider-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 200Gi
