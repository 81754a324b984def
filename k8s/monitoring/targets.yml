# The Service, and not its pods: any of them reports every replica.
- targets: ["outrider-serve-svc:8000"]
