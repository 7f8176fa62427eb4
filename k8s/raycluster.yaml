# A long-running cluster for `dinex submit`. docs/clusters.md has the steps.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: dinex
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 300
    securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}  # It runs the driver, and no worker.
    template:
      spec:
        securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
        containers:
          - name: ray-head
            image: dinex:0.5.0
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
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
              envFrom:
                - secretRef: {name: dinex-credentials}
              resources:
                limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: 1}
