# First write the peers file and the credentials here, as docs/containers.md shows.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - service.yaml
  - statefulset.yaml
  - disruption-budget.yaml

labels:
  - pairs:
      app.kubernetes.io/name: herds
    includeSelectors: true

configMapGenerator:
  - name: herds-peers
    files: [peers.yaml]

secretGenerator:
  - name: herds-credentials
    files: [.herds/credentials.pem]

generatorOptions:
  # Clients mount these by name. And new credentials cannot be rolled out one node at a time.
  disableNameSuffixHash: true
