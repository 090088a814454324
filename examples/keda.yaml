# KEDA scales this Deployment by aliquot's metrics. It adds a worker when the workers are, on average, busy or
# throttled for more than 70% of the time.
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
  # Keep at least one replica. With no pod there are no metrics, so KEDA could not scale up again.
  minReplicaCount: 1
  maxReplicaCount: 8
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        threshold: "0.7"
        # Treat missing metrics as an error, so that a failed scrape does not look like an idle service.
        ignoreNullValues: "false"
        # A worker can be throttled while its last kernel still runs, so the two rates can add up to more than 1.
        # The query caps each worker's sum at 1.
        query: >-
          sum(max by (pod) (clamp_max(
            rate(aliquot_container_busy_seconds_total{namespace="team", workload="Deployment/worker"}[2m])
            + rate(aliquot_container_throttled_seconds_total{namespace="team", workload="Deployment/worker"}[2m]),
          1)))
