# A head that runs no replica, a pod for each API replica, and a pod for each engine.
# An overlay adds serveConfigV2 and the engine pods' resources.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: outrider
spec:
  excludeHeadPodFromServeSvc: true
  rayClusterDeletionDelaySeconds: 630  # after an upgrade, the old cluster's streams get the 600 s drain too
  upgradeStrategy:
    type: NewCluster
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token
      secretName: outrider  # its key auth_token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 120
      securityContext: &container-security
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]

    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          terminationGracePeriodSeconds: &grace 660
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray
              image: outrider
              securityContext: *container-security
              env: &environment
                - name: OUTRIDER_API_KEY
                  valueFrom:
                    secretKeyRef: {name: outrider, key: api_key}
                - name: OUTRIDER_ADMIN_API_KEY
                  valueFrom:
                    secretKeyRef: {name: outrider, key: admin_api_key, optional: true}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: outrider, key: hub_token, optional: true}
                - {name: HF_HOME, value: /models}
                - {name: TRITON_CACHE_DIR, value: /models/triton}  # so that a new pod compiles no kernels
                - {name: HF_HUB_DISABLE_TELEMETRY, value: "1"}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
                # HAProxy reloads when replicas come or go, and by default cuts the streams it held 120 s later.
                - {name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S, value: "630"}
                # How long Ray lets a node's replicas drain after SIGTERM. Its default is 30 s.
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "630"}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {memory: 8Gi}
              # These ask whether Ray is alive. An engine that fails is restarted by its replica, and needs no new pod.
              startupProbe: &started
                httpGet: {path: /api/healthz, port: 52365}
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 60
              livenessProbe: &alive
                httpGet: {path: /api/healthz, port: 52365}
                periodSeconds: 10
                timeoutSeconds: 5
                failureThreshold: 12
              readinessProbe:
                httpGet: {path: /api/healthz, port: 52365}
                periodSeconds: 5
                timeoutSeconds: 5
              volumeMounts:
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - &shared-memory
              name: shared-memory  # Ray's object store and NCCL. It counts towards the memory limit
              emptyDir: {medium: Memory}

    # Each group's maxReplicas is twice the most replicas in args, which leaves room to replace them all at once.
    workerGroupSpecs:
      - groupName: engine
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: *grace
            automountServiceAccountToken: false
            securityContext: *pod-security
            containers:
              - name: ray
                image: outrider
                securityContext: *container-security
                env: *environment
                ports: &worker-ports
                  - {name: serve, containerPort: 8000}
                startupProbe: *started
                livenessProbe: *alive
                readinessProbe: &proxy-ready  # fails while the pod drains, or its proxy has no API replica to send to
                  httpGet: {path: /-/healthz, port: 8000}
                  periodSeconds: 5
                  timeoutSeconds: 5
                  failureThreshold: 1
                volumeMounts: &worker-mounts
                  - {name: shared-memory, mountPath: /dev/shm}
                  - {name: models, mountPath: /models}
            volumes: &worker-volumes
              - *shared-memory
              - name: models
                persistentVolumeClaim: {claimName: outrider-models}

      # API replicas have pods of their own, so that none keeps an idle GPU from being given back.
      - groupName: api
        replicas: 1
        minReplicas: 1
        maxReplicas: 8
        rayStartParams:
          num-cpus: "0"  # keeps engines out
          resources: '"{\"api\": 1}"'
        template:
          spec:
            terminationGracePeriodSeconds: *grace
            automountServiceAccountToken: false
            securityContext: *pod-security
            containers:
              - name: ray
                image: outrider
                securityContext: *container-security
                env: *environment
                ports: *worker-ports
                resources:
                  requests: {cpu: "2", memory: 4Gi}
                  limits: {memory: 4Gi}
                startupProbe: *started
                livenessProbe: *alive
                readinessProbe: *proxy-ready
                volumeMounts: *worker-mounts
            volumes: *worker-volumes
