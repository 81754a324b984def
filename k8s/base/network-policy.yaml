# Ray runs whatever code reaches its ports, and NCCL's have no guard at all, so only HTTP is open to clients.
# Egress is left open, for the model hub, DNS and the Kubernetes API.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: outrider
spec:
  podSelector:
    matchLabels: {ray.io/is-ray-node: "yes"}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/is-ray-node: "yes"}
    - from:  # the operator deploys through Ray's dashboard, and checks the head's proxy
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: ray-system}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - port: 8265
        - port: 8000
    - from:  # clients, and Prometheus
        - podSelector: {}
        - namespaceSelector:
            matchLabels: {outrider-client: "true"}
      ports:
        - port: 8000
