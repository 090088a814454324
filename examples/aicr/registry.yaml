# This folder adds aliquot to NVIDIA's AI Cluster Runtime (AICR). Pass it to `aicr recipe` and `aicr bundle` as --data.
# Replace registry.example.com with the registry that has your copy of the chart.
apiVersion: aicr.nvidia.com/v1alpha1
kind: ComponentRegistry
components:
  - name: aliquot
    displayName: aliquot
    valueOverrideKeys: [aliquot]
    healthCheck:
      assertFile: checks/aliquot/health-check.yaml
    helm:
      defaultRepository: oci://registry.example.com/charts
      defaultChart: aliquot
      defaultVersion: 0.1.0
      defaultNamespace: aliquot-system
    nodeScheduling:
      system:
        nodeSelectorPaths: [webhook.nodeSelector]
        tolerationPaths: [webhook.tolerations]
      accelerated:
        nodeSelectorPaths: [agent.nodeSelector]
        tolerationPaths: [agent.tolerations]
