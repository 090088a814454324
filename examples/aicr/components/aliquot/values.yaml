# AICR installs aliquot's chart with these values. Replace the repository with the one that has your image.
mode: dra
image:
  repository: registry.example.com/aliquot
paths:
  driverRoot: /run/nvidia/driver
monitoring:
  serviceMonitor: {enabled: true}
  prometheusRule: {enabled: true}
