# attach: NVIDIA's device plugin hands out the cards (Kubernetes 1.28 and later).
# dra: aliquot does, and never promises a card more than it has (1.34 and later, with DRAConsumableCapacity).
mode: attach

image:
  # What docker/build made, where the nodes can pull it.
  repository: aliquot
  # The chart's appVersion if empty. It may end in @sha256:DIGEST.
  tag: ""
  pullPolicy: IfNotPresent
# For the webhook and the agent. In attach mode, users' pods pull the image with their own secrets.
imagePullSecrets: []

# The resource through which pods ask for cards. Attach mode adds it, and dra mode replaces it.
cardResource: nvidia.com/gpu
# Set on pods with a share that have none, if NVIDIA's runtime is not the nodes' default.
runtimeClass: ""
# Set on pods with a share that name no scheduler, for a profile that packs nodes.
schedulerName: ""
# Where shares go in dra mode, unless a pod says otherwise: pack, spread or any.
placement: pack
# Write each share into its container's resources, for quotas and autoscalers.
writeResources: true
# Cards that no node has yet but an autoscaler can add, with their usable memory:
# [{model: NVIDIA L4, memory: 22Gi}]
expectedCards: []

# How many times over a card may be booked.
oversubscription:
  memory: 1
  cores: 1
podsPerCard: 50
# In dra mode, give a node's tenants a folder in common. Burst and priority need it.
board: true

# Cards for a cluster that has none, such as kind's, on each node: [{model: A10, memory: 24Gi}]
simulatedCards: []

# On the nodes.
paths:
  kubelet: /var/lib/kubelet
  # /run/nvidia/driver under the GPU operator's driver container.
  driverRoot: /
  # The runtime's two folders of CDI specs. aliquot writes to the first.
  cdi: /var/run/cdi
  staticCdi: /etc/cdi
  state: /var/lib/aliquot
  run: /run/aliquot

# Read the resources and annotations of HAMi, Volcano and KAI.
compatibility:
  enabled: false
  # Pods with a share that name one of these get the default scheduler. Take out any that you keep.
  retiredSchedulers: [hami-scheduler, kai-scheduler, volcano]
  hami:
    count: nvidia.com/gpu
    memory: nvidia.com/gpumem
    memoryFactor: 1
    memoryPercentage: nvidia.com/gpumem-percentage
    cores: nvidia.com/gpucores
    priority: nvidia.com/priority
  volcano:
    memoryFactor: 1

# In dra mode, evict pods of lower priority to make room on a card.
preemption: true

watchdog:
  # Evict a pod that stays over its memory, or uses a shared card without the library.
  evict: false

monitoring:
  # These two need the Prometheus operator.
  serviceMonitor:
    enabled: false
    labels: {}
    interval: 30s
  prometheusRule:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: true
    labels:
      grafana_dashboard: "1"

webhook:
  replicas: 2
  port: 8443
  timeoutSeconds: 10
  drainSeconds: 5
  # How long a template for claims is kept after its last pod was created.
  keepTemplates: 10m
  certificate:
    # Of the certificates that the webhook makes for itself.
    lifetime: 365d
    # Or a kubernetes.io/tls Secret of yours, for aliquot-webhook.NAMESPACE.svc.
    secretName: ""
    # Its authority in PEM, unless something injects that through the annotations below.
    caBundle: ""
  configurationAnnotations: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 50m, memory: 48Mi}
    limits: {memory: 512Mi}

agent:
  port: 9835
  # Its tenants can neither start nor end without it, so it must be the last to go.
  priorityClassName: system-node-critical
  # If empty, the agent runs on nodes that have one of the labels below.
  nodeSelector: {}
  nodeLabels:
    - aliquot.dev/agent
    - nvidia.com/gpu.present
    - feature.node.kubernetes.io/pci-10de.present
    - cloud.google.com/gke-accelerator
  tolerations:
    - {operator: Exists}
  resources:
    requests: {cpu: 20m, memory: 32Mi}
    limits: {memory: 256Mi}
