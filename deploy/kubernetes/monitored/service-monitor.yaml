apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: occfm
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: occfm}
  endpoints:
    - {port: metrics, interval: 15s}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: occfm-serve
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: occfm-serve}
  endpoints:
    - {port: http, interval: 15s}
