# Ray's pods reach each other. Only the operator and the Prefect worker's keeper reach the job API.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: orbit
spec:
  podSelector:
    matchLabels: {ray.io/cluster: orbit}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: orbit}
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: orbit-prefect-worker}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: ray-system}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - {protocol: TCP, port: 8265}
