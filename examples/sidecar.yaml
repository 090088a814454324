# This pod gives shares to its containers by name: to an init container, a sidecar and the main container.
# The container `proxy` is not named, so it gets no share.
apiVersion: v1
kind: Pod
metadata:
  name: pipeline
  annotations:
    aliquot.dev/memory: "warm-up=1Gi,embedder=2Gi,trainer=60%"
    aliquot.dev/cores: "embedder=20,trainer=50"
spec:
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    seccompProfile: {type: RuntimeDefault}
  initContainers:
    - name: warm-up
      image: your-cuda-image
      command: [nvidia-smi]
      resources: &resources
        requests: {cpu: 100m}
        limits: {cpu: 200m}
      securityContext: &security
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
    - name: embedder
      restartPolicy: Always
      image: your-cuda-image
      command: [sleep, infinity]
      resources: *resources
      securityContext: *security
  containers:
    - name: proxy
      image: your-cuda-image
      command: [sleep, infinity]
      resources: *resources
      securityContext: *security
    - name: trainer
      image: your-cuda-image
      command: [sleep, infinity]
      resources: *resources
      securityContext: *security
