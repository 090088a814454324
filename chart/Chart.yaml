apiVersion: v2
name: aliquot
description: Lets containers share NVIDIA cards, each held to its share of memory and time
type: application
version: 0.1.0
appVersion: 0.1.0
# The webhook configurations use match conditions, which need Kubernetes 1.28.
kubeVersion: ">=1.28.0-0"
