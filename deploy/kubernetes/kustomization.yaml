# Needs the secrets nnhal-tls and nnhal-tokens; docs/deployment.md has the commands.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, scaling.yaml]
labels:
  - pairs: { app.kubernetes.io/name: nnhal }
    includeSelectors: true
images:
  - name: nnhal
    newName: registry.example.com/nnhal
    newTag: 0.1.0
