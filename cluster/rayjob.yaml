# One job on Kubernetes: a small head, and autoscaled spot GPU workers.
# It needs KubeRay 1.6, an image built from cluster/Dockerfile, and a ReadWriteMany claim named
# `evals` for the job file, the checkpoints, the run directory and the download caches.
#   kubectl apply -f cluster/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: tiif-sweep
spec:
  entrypoint: tiif-ray run /evals/sweep.yaml
  backoffLimit: 2  # Each attempt gets a new cluster, and resumes from the run directory.
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: |
    env_vars: {RAY_JOB_STOP_WAIT_TIME_S: "30", PYTHONUNBUFFERED: "1"}
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # KubeRay creates the token, for these pods only.
    enableInTreeAutoscaling: true
    autoscalerOptions: {idleTimeoutSeconds: 60}
    headGroupSpec:
      serviceType: ClusterIP  # The dashboard is not reachable from outside the cluster.
      rayStartParams: {num-cpus: "0"}  # It runs the driver and the collector, and no worker.
      template:
        spec:  # Not on a spot node: the loss of the head ends the attempt.
          # The claim's root directory is usually owned by root. fsGroup makes it writable.
          securityContext: &security
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch  # Do not traverse every checkpoint at each start.
          containers:
            - name: head
              image: &image tiif-ray:0.1.0
              resources:
                limits: {cpu: "4", memory: 16Gi}
              env: &caches  # On the claim, so that a new pod downloads nothing again.
                - {name: HF_HOME, value: /evals/.cache/huggingface}
                - {name: TIIF_RAY_CACHE, value: /evals/.cache/tiif-ray}
              envFrom: &keys
                - secretRef: {name: tiif-keys, optional: true}  # HF_TOKEN, OPENAI_API_KEY, AWS_…
              volumeMounts: &mounts
                - {name: evals, mountPath: /evals}
          volumes: &volumes
            - name: evals
              persistentVolumeClaim: {claimName: evals}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 32
        rayStartParams: {}
        template:
          spec:
            securityContext: *security
            # GKE's label for spot nodes. On EKS: eks.amazonaws.com/capacityType: SPOT.
            nodeSelector: {cloud.google.com/gke-spot: "true"}
            tolerations:
              - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                resources:  # A 72B judge needs a pod with four GPUs.
                  limits: {cpu: "12", memory: 120Gi, nvidia.com/gpu: "1"}
                env: *caches
                envFrom: *keys
                volumeMounts: *mounts
            volumes: *volumes
