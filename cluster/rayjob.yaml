# kubectl create secret generic rayft-keys --from-env-file=keys.env
# kubectl apply -f cluster/rayjob.yaml
# Set the image (three times), the bucket and the GPU type first. Both groups scale from zero.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rayft
spec:
  # The pods' disks go with them, so the output belongs on an object store.
  entrypoint: >-
    rayft train jobs/s3-millions.yaml --dataset s3://YOUR_BUCKET/data/ --output_dir s3://YOUR_BUCKET/runs/first
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    authOptions: {mode: token}
    headGroupSpec:
      serviceType: ClusterIP  # The dashboard is reachable only inside the cluster.
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: head
              image: YOUR_REGISTRY/rayft:0.1.0
              # HF_TOKEN and the like. The driver hands them to the workers.
              envFrom:
                - secretRef: {name: rayft-keys, optional: true}
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: tokenizers
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            containers:
              - name: worker
                image: YOUR_REGISTRY/rayft:0.1.0
                resources:
                  limits: {cpu: "8", memory: 16Gi}
      - groupName: gpus
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams:
          # Without its type, the autoscaler cannot know that this group has what the workers ask for.
          resources: '"{\"accelerator_type:L40S\": 1}"'
        template:
          spec:
            restartPolicy: Never
            nodeSelector: {nvidia.com/gpu.product: NVIDIA-L40S}
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: YOUR_REGISTRY/rayft:0.1.0
                resources:
                  limits: {cpu: "32", memory: 256Gi, nvidia.com/gpu: "4"}
