# This overlay adds aliquot to every recipe, and stops NVIDIA's device plugin and DRA driver from handing out cards.
apiVersion: aicr.nvidia.com/v1alpha1
kind: RecipeMetadata
metadata: {name: aliquot}
spec:
  base: base
  criteria: {intent: any}
  constraints:
    # Before Kubernetes 1.36, also turn on the feature gate DRAConsumableCapacity.
    - {name: K8s.server.version, value: ">= 1.34"}
  componentRefs:
    - name: aliquot
      type: Helm
      source: oci://registry.example.com/charts
      version: 0.1.0
      valuesFile: components/aliquot/values.yaml
      dependencyRefs: [gpu-operator, kube-prometheus-stack]
    - name: gpu-operator
      type: Helm
      overrides:
        cdi: {enabled: true}
        devicePlugin: {enabled: false}
    # NVIDIA's DRA driver stays installed, because it also manages compute domains.
    - name: nvidia-dra-driver-gpu
      type: Helm
      overrides:
        gpuResourcesEnabledOverride: false
        resources:
          gpus: {enabled: false}
