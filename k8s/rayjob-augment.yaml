# Rewrite all of e-SNLI with a vLLM actor on each GPU, in a cluster of its own. Set your bucket and image.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: dinex-augment
spec:
  entrypoint: >-
    dinex run /opt/dinex/jobs/augment/esnli.yaml
    store=s3://my-bucket/store output=s3://my-bucket/esnli-rewrites
    resources.gpu=true
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  backoffLimit: 1  # A retry resumes from the store.
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: ray-job-submitter
          image: dinex:0.5.0
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          resources:
            limits: {cpu: "1", memory: 1Gi}
  rayClusterSpec:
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
