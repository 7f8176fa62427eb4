# serve/gpu.yaml under KubeRay, behind the service dinex-serve-serve-svc. Set your bucket and image.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: dinex-serve
spec:
  serveConfigV2: |
    proxy_location: EveryNode
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: dinex
        route_prefix: /
        import_path: dinex.serving.app:build
        args:
          models:
            esnli: s3://my-bucket/esnli/model
            snli: s3://my-bucket/snli-layers/model
          limits: {queued_rows: 1024}
        deployments:
          - name: esnli-generator
            ray_actor_options: {num_cpus: 2, num_gpus: 1}
            autoscaling_config: {min_replicas: 1, max_replicas: 6, target_ongoing_requests: 48}
          - name: esnli-predictor
            ray_actor_options: {num_cpus: 2, num_gpus: 0.5}
            autoscaling_config: {min_replicas: 1, max_replicas: 2, target_ongoing_requests: 48}
          - name: snli-layers
            ray_actor_options: {num_cpus: 2, num_gpus: 0.5}
            autoscaling_config: {min_replicas: 1, max_replicas: 2, target_ongoing_requests: 48}
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # It runs no model.
      template:
        spec:
          securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: ray-head
              image: dinex:0.5.0
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              env:
                - name: DINEX_API_KEY
                  valueFrom: {secretKeyRef: {name: dinex-api-key, key: key}}
              envFrom:
                - secretRef: {name: dinex-credentials}
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        template:
          spec:
            securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: dinex:0.5.0
                securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
                env:
                  - name: DINEX_API_KEY
                    valueFrom: {secretKeyRef: {name: dinex-api-key, key: key}}
                envFrom:
                  - secretRef: {name: dinex-credentials}
                resources:
                  limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: 1}
