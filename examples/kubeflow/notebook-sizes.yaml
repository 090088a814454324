# These PodDefaults offer two sizes of share to Kubeflow notebooks. Apply them in each profile's namespace.
# In the form for a new notebook, a user picks one under Configurations, and leaves the number of GPUs at none.
apiVersion: kubeflow.org/v1alpha1
kind: PodDefault
metadata: {name: share-small}
spec:
  desc: "GPU share: small (4 GiB, 10% of the time)"
  selector:
    matchLabels: {share-small: "true"}
  annotations:
    aliquot.dev/memory: 4Gi
    aliquot.dev/cores: "10"
---
apiVersion: kubeflow.org/v1alpha1
kind: PodDefault
metadata: {name: share-large}
spec:
  desc: "GPU share: large (16 GiB, 40% of the time)"
  selector:
    matchLabels: {share-large: "true"}
  annotations:
    aliquot.dev/memory: 16Gi
    aliquot.dev/cores: "40"
