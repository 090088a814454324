# For kube-scheduler's --config. The second profile fills nodes in turn, and pods with a share get it through
# the chart's value `schedulerName: aliquot-pack`. All other pods are placed as before.
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
profiles:
  - schedulerName: default-scheduler
  - schedulerName: aliquot-pack
    plugins:
      score:
        # These two would spread pods over nodes. A pod's required constraints still hold.
        disabled: [{name: NodeResourcesBalancedAllocation}, {name: PodTopologySpread}]
    pluginConfig:
      - name: NodeResourcesFit
        args:
          scoringStrategy:
            type: MostAllocated
            resources:
              - {name: aliquot.dev/memory-mib, weight: 1}
              - {name: aliquot.dev/cores, weight: 1}
