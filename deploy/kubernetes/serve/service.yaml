apiVersion: v1
kind: Service
metadata:
  name: occfm-serve
spec:
  ports:
    - {name: http, port: 8501, targetPort: http}
