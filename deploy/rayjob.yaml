# The built-in loop on Kubernetes, for KubeRay: kubectl apply -f deploy/rayjob.yaml
# It has never been applied to a cluster. Build the image from the Dockerfile, and create a
# ReadWriteMany claim named fleet-runs: every pod writes to the run directory.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: fleet-nvfp4
spec:
  entrypoint: >-
    python3 /opt/fleet/jobs/grpo.py /opt/fleet/configs/nvfp4_etp4.yaml
    run_dir=/runs/nvfp4 resume=true
  backoffLimit: 2  # a retry resumes from the last checkpoint
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # the driver and the coordinator, and nothing else
      template:
        spec:
          containers:
            - name: head
              image: &image fleet:latest
              resources:
                limits: {cpu: 8, memory: 32Gi}
              volumeMounts: &mounts
                - {name: runs, mountPath: /runs}
          volumes: &volumes
            - {name: runs, persistentVolumeClaim: {claimName: fleet-runs}}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2  # one for the two replicas, and one for the trainer
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                resources:
                  # The weight store counts against this. `fleet check` gives its size.
                  limits: {cpu: 64, memory: 512Gi, nvidia.com/gpu: 8}
                volumeMounts: *mounts
            volumes: *volumes
