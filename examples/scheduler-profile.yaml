# Pass this file to kube-scheduler as --config. Its second profile fills one node before it starts on the next.
# Set the chart's value `schedulerName: aliquot-pack` to use that profile for pods with a share.
# All other pods are placed as before.
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
profiles:
  - schedulerName: default-scheduler
  - schedulerName: aliquot-pack
    plugins:
      score:
        # These two plugins would spread pods over nodes. Only their scoring is off, so required constraints still hold.
        disabled: [{name: NodeResourcesBalancedAllocation}, {name: PodTopologySpread}]
    pluginConfig:
      - name: NodeResourcesFit
        args:
          scoringStrategy:
            type: MostAllocated
            resources:
              - {name: aliquot.dev/memory-mib, weight: 1}
              - {name: aliquot.dev/cores, weight: 1}
