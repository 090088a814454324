# Kueue charges a Job by its template, so the share must be written there as resources.
apiVersion: batch/v1
kind: Job
metadata:
  name: sweep
  namespace: research
  labels: {kueue.x-k8s.io/queue-name: guaranteed}
spec:
  parallelism: 2
  completions: 2
  template:
    metadata:
      annotations: {kueue.x-k8s.io/podset-required-topology: kubernetes.io/hostname}
    spec:
      restartPolicy: Never
      containers:
        - name: trainer
          image: your-cuda-image
          command: [sleep, infinity]
          resources:
            limits: {cpu: 1, memory: 2Gi, aliquot.dev/memory-mib: 10240, aliquot.dev/cores: 25}
---
# Kueue charges a Deployment by its pods, after the webhook has edited them, so annotations work here too.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ranker
  namespace: product
  labels: {kueue.x-k8s.io/queue-name: guaranteed}
spec:
  replicas: 2
  selector:
    matchLabels: {app: ranker}
  template:
    metadata:
      labels: {app: ranker}
      annotations:
        aliquot.dev/memory: 4Gi
        aliquot.dev/cores: "10"
    spec:
      containers:
        - name: server
          image: your-cuda-image
          command: [sleep, infinity]
          resources:
            limits: {cpu: 1, memory: 2Gi}
