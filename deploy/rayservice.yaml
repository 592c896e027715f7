# Auricle on KubeRay, with 2 to 64 CPU replicas. The Serve config has run on a local two-node cluster;
# the rest has not run on Kubernetes. Build the Dockerfile, push it, name it under `image`, and then:
#
#   kubectl create secret generic auricle --from-literal=api-key=KEY
#   kubectl apply -f deploy/rayservice.yaml
#
# For GPUs, set `device: cuda` and add `nvidia.com/gpu: 1` to the workers' resources.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: auricle
spec:
  serveConfigV2: |
    proxy_location: EveryNode
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
      - name: auricle
        route_prefix: /
        import_path: auricle.cluster.deployment:build
        args:
          api_key_variable: AURICLE_API_KEY
          replica_cores: 2
          settings:
            model: openai/whisper-base
            engine:
              device: cpu
        deployments:
          - name: Replica
            autoscaling_config:
              min_replicas: 2
              max_replicas: 64
              # Half of the 16 sequences that a CPU engine runs at once. A realtime session counts as one.
              target_ongoing_requests: 8
              upscale_delay_s: 15
              downscale_delay_s: 600
  rayClusterConfig:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        object-store-memory: "268435456"
        resources: '"{\"TPU\": 0}"'
      template:
        spec:
          securityContext: &security
            runAsNonRoot: true
          containers:
            - name: ray-head
              image: &image auricle:0.1.0
              env: &environment
                # These two put Auricle's guard into Ray's proxies. The app refuses to build without them.
                - name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH
                  value: auricle.cluster.proxy.install
                - name: RAY_USE_UVLOOP
                  value: "0"
                - name: RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING
                  value: "0"
                - name: RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S
                  value: "60"
                - name: RAY_USAGE_STATS_ENABLED
                  value: "0"
                # Ray would still report that reporting is off.
                - name: RAY_USAGE_STATS_REPORT_URL
                  value: http://127.0.0.1:0
                - name: AURICLE_API_KEY
                  valueFrom:
                    secretKeyRef: {name: auricle, key: api-key}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: replicas
        replicas: 2
        minReplicas: 2
        # One more than there are replicas: an update plans on a free worker before it replaces any.
        maxReplicas: 65
        rayStartParams:
          object-store-memory: "268435456"
          resources: '"{\"TPU\": 0}"'
        template:
          spec:
            securityContext: *security
            terminationGracePeriodSeconds: 330
            containers:
              - name: ray-worker
                image: *image
                env: *environment
                resources:
                  limits: {cpu: "2", memory: 5Gi, ephemeral-storage: 24Gi}
