# One run of the jobs file on the cluster of ray-cluster.yaml. Use `kubectl create`, not `apply`.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  generateName: orbit-
spec:
  clusterSelector:
    ray.io/cluster: orbit
  # The operator submits the job itself, so there is no submitter pod for a spot node to lose.
  submissionMode: HTTPMode
  # Ray keeps a driver on the head only while it reserves nothing: set no entrypointNumCpus.
  entrypoint: orbit run s3://YOUR-BUCKET/orbit/jobs.toml
