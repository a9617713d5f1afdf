# The workers, with what the Prometheus Operator and Grafana's dashboard sidecar look for.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, ../../grafana, service-monitor.yaml, rules.json]
