# Keeps a Prefect worker running on Ray's head, where a driver has to be. The worker is a Ray job;
# this pod only watches it, and submits it again when it ends or the head is replaced.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orbit-prefect-worker
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: &labels {app.kubernetes.io/name: orbit-prefect-worker}
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      containers:
        - name: keeper
          image: YOUR-REGISTRY/orbitlib:YOUR-TAG
          command: [bash, -c]
          # An earlier pod's worker may be in the middle of a run, so it is followed to its end.
          args:
            - |
              ray job logs --follow prefect-worker
              ray job delete prefect-worker
              ray job submit --submission-id prefect-worker -- prefect worker start --pool orbit --limit 1
          env:
            - {name: RAY_API_SERVER_ADDRESS, value: "http://orbit-head-svc:8265"}
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: orbit, key: auth_token}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          resources:
            requests: {cpu: 50m, memory: 512Mi}
            limits: {memory: 512Mi}
