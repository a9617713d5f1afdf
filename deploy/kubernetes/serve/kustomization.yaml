# `occfm serve`. List it beside `base` or `monitored`, whose settings it mounts.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
labels:
  - pairs: {app.kubernetes.io/name: occfm-serve}
    includeSelectors: true
resources: [deployment.yaml, service.yaml, disruption-budget.yaml]
