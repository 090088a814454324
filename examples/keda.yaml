# Adds workers when they are busy or throttled for over 70% of the time, on average.
apiVersion: apps/v1
kind: Deployment
metadata: {name: worker, namespace: team}
spec:
  selector:
    matchLabels: {app: worker}
  template:
    metadata:
      labels: {app: worker}
      annotations:
        aliquot.dev/memory: 2Gi
        aliquot.dev/cores: "20"
    spec:
      containers:
        - name: main
          image: your-cuda-image
          command: [sleep, infinity]
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: worker, namespace: team}
spec:
  scaleTargetRef: {name: worker}
  # With no pod there is no series, so this cannot wake a workload from zero.
  minReplicaCount: 1
  maxReplicaCount: 8
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        threshold: "0.7"
        # A lost target is an error, and not an idle service.
        ignoreNullValues: "false"
        # A worker can wait for its share while its last kernel runs, so each is cut off at 1.
        query: >-
          sum(max by (pod) (clamp_max(
            rate(aliquot_container_busy_seconds_total{namespace="team", workload="Deployment/worker"}[2m])
            + rate(aliquot_container_throttled_seconds_total{namespace="team", workload="Deployment/worker"}[2m]),
          1)))
