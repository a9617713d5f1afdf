apiVersion: v1
kind: Service
metadata:
  name: occfm
spec:
  clusterIP: None
  # Recovering and paused workers are not ready, and theirs are the metrics that matter most.
  publishNotReadyAddresses: true
  ports:
    - {name: metrics, port: 9464, targetPort: metrics}
