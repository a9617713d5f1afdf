apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: occfm-serve
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: occfm-serve}
