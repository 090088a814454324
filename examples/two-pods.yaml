# These two pods share a card. Replace your-cuda-image with your image, apply the file, and then see a pod's share:
#   kubectl exec small -- nvidia-smi
apiVersion: v1
kind: Pod
metadata:
  name: small
  annotations:
    aliquot.dev/memory: "25%"
    aliquot.dev/cores: "30"
spec:
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: main
      image: your-cuda-image
      command: [sleep, infinity]
      resources:
        requests: {cpu: 500m, memory: 1Gi}
        limits: {cpu: 500m, memory: 1Gi}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Pod
metadata:
  name: large
  annotations:
    aliquot.dev/memory: "8Gi"
    aliquot.dev/cores: "60"
spec:
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: main
      image: your-cuda-image
      command: [sleep, infinity]
      resources:
        requests: {cpu: 500m, memory: 1Gi}
        limits: {cpu: 500m, memory: 1Gi}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
