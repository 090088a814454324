mode: dra
image:
  repository: registry.example.com/aliquot
paths:
  driverRoot: /run/nvidia/driver
monitoring:
  serviceMonitor: {enabled: true}
  prometheusRule: {enabled: true}
