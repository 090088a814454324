# Two services on one card. Start them with `aliquot compose up`.
services:
  server:
    image: ${IMAGE:-nvidia/cuda:12.6.3-base-ubuntu24.04}
    command: [sleep, infinity]
    labels:
      aliquot.dev/memory: 4Gi
      aliquot.dev/cores: 30
      aliquot.dev/compute-priority: high
    deploy: &card
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  trainer:
    image: ${IMAGE:-nvidia/cuda:12.6.3-base-ubuntu24.04}
    command: [sleep, infinity]
    labels:
      aliquot.dev/memory: 50%
      aliquot.dev/cores: 60
      aliquot.dev/burst: "true"
    deploy: *card
