apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
labels:
  - pairs: {app.kubernetes.io/name: occfm}
    includeSelectors: true
resources: [deployment.yaml, service.yaml, disruption-budget.yaml]
# The name carries a hash of the content, so a change of settings rolls the workers.
configMapGenerator:
  - name: occfm
    files: [occfm.toml]
