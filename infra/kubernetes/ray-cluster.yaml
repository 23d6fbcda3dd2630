# A small head that stays, and spot workers that exist only while there is work.
# Needs KubeRay 1.6 or later. The spot labels are those of Karpenter, EKS, GKE and AKS.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: orbit
spec:
  rayVersion: "2.61.0"
  # KubeRay makes the token, and keeps it in a Secret with the cluster's name.
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 120
    securityContext: &unprivileged
      runAsNonRoot: true
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
      seccompProfile: {type: RuntimeDefault}

  headGroupSpec:
    serviceType: ClusterIP
    # Ray does not tell a driver what its autoscaler can start. This makes `auto` ask for GPUs.
    labels: {orbitlib/scales-gpus: "true"}
    # Drivers run here, and no shard may compete with them.
    rayStartParams:
      num-cpus: "0"
      num-gpus: "0"
    template:
      metadata:
        annotations:
          cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
          karpenter.sh/do-not-disrupt: "true"
      spec:
        affinity:
          nodeAffinity:
            requiredDuringSchedulingIgnoredDuringExecution:
              nodeSelectorTerms:
                - matchExpressions:
                    - {key: karpenter.sh/capacity-type, operator: NotIn, values: [spot]}
                    - {key: eks.amazonaws.com/capacityType, operator: NotIn, values: [SPOT]}
                    - {key: cloud.google.com/gke-spot, operator: NotIn, values: ["true"]}
                    - {key: kubernetes.azure.com/scalesetpriority, operator: NotIn, values: [spot]}
        containers:
          - name: ray
            image: &image YOUR-REGISTRY/orbitlib:YOUR-TAG
            securityContext: *unprivileged
            # The storage's credentials, and Prefect's address and key.
            envFrom: &environment
              - secretRef: {name: orbit-environment, optional: true}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
            resources:
              requests: {cpu: "2", memory: 12Gi}
              limits: {memory: 12Gi}

  workerGroupSpecs:
    - groupName: spot-gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 16
      # CPU jobs stay off these nodes, which can then be given back.
      labels: {orbitlib/gpu-work-only: "true"}
      rayStartParams: {}
      template:
        spec:
          automountServiceAccountToken: false
          affinity: &on-spot
            nodeAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                nodeSelectorTerms:
                  - matchExpressions:
                      - {key: karpenter.sh/capacity-type, operator: In, values: [spot]}
                  - matchExpressions:
                      - {key: eks.amazonaws.com/capacityType, operator: In, values: [SPOT]}
                  - matchExpressions:
                      - {key: cloud.google.com/gke-spot, operator: In, values: ["true"]}
                  - matchExpressions:
                      - {key: kubernetes.azure.com/scalesetpriority, operator: In, values: [spot]}
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists}
            - &gke-spot {key: cloud.google.com/gke-spot, operator: Exists}
            - &aks-spot {key: kubernetes.azure.com/scalesetpriority, operator: Exists}
          containers:
            - name: ray
              image: *image
              securityContext: *unprivileged
              envFrom: *environment
              # These fit a node with 8 cores, 32 GiB and one GPU. Decoding 1,000 images a second
              # takes about six cores, and driving the GPU one.
              resources:
                limits: {cpu: "7", memory: 24Gi, nvidia.com/gpu: 1}

    # CPU jobs run here. If you remove this group, remove the GPU nodes' label too.
    - groupName: spot-cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          automountServiceAccountToken: false
          affinity: *on-spot
          tolerations: [*gke-spot, *aks-spot]
          containers:
            - name: ray
              image: *image
              securityContext: *unprivileged
              envFrom: *environment
              resources:
                limits: {cpu: "7", memory: 26Gi}
