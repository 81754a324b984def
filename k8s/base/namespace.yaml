apiVersion: v1
kind: Namespace
metadata:
  name: outrider
  labels:
    pod-security.kubernetes.io/enforce: baseline
    pod-security.kubernetes.io/warn: restricted
