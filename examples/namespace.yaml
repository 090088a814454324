# This namespace gives a team a default share, a maximum for each container, and a quota over all its pods.
apiVersion: v1
kind: Namespace
metadata:
  name: team
  labels:
    # With this label, a container that asks only for nvidia.com/gpu also gets the default share.
    aliquot.dev/enforce: "true"
  annotations:
    aliquot.dev/default-memory: 4Gi
    aliquot.dev/default-cores: "25"
    aliquot.dev/max-memory: 50%
    aliquot.dev/max-cores: "50"
    # Pods that ask for high priority are refused.
    aliquot.dev/allow-high-priority: "false"
---
apiVersion: v1
kind: ResourceQuota
metadata:
  name: gpu-shares
  namespace: team
spec:
  hard:
    requests.aliquot.dev/memory-mib: 65536
    requests.aliquot.dev/cores: 400
