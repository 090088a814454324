# These Kueue queues divide the cards between two teams in one cohort. Each team has a queue with a guaranteed
# quota, and a queue that only borrows idle quota. Borrowed work is preempted when the owner needs the quota.
# Quotas are in MiB and cores. The quota for `claims` only needs to be too large to reach.
apiVersion: kueue.x-k8s.io/v1beta2
kind: Topology
metadata: {name: hosts}
spec:
  levels: [{nodeLabel: kubernetes.io/hostname}]
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata: {name: shared-cards}
spec:
  nodeLabels: {nvidia.com/gpu.present: "true"}
  topologyName: hosts
---
apiVersion: v1
kind: List
items:
  - apiVersion: kueue.x-k8s.io/v1beta2
    kind: ClusterQueue
    metadata: {name: research-guaranteed}
    spec: &guaranteed
      cohortName: gpus
      namespaceSelector: {}
      preemption: {reclaimWithinCohort: Any}
      resourceGroups:
        - coveredResources: &covered [cpu, memory, aliquot.dev/memory-mib, aliquot.dev/cores, aliquot.dev/claims]
          flavors:
            - name: shared-cards
              resources:
                - {name: cpu, nominalQuota: 16, borrowingLimit: 0}
                - {name: memory, nominalQuota: 64Gi, borrowingLimit: 0}
                - {name: aliquot.dev/memory-mib, nominalQuota: 40000, borrowingLimit: 0}
                - {name: aliquot.dev/cores, nominalQuota: 100, borrowingLimit: 0}
                - {name: aliquot.dev/claims, nominalQuota: 1000, borrowingLimit: 0}
  - apiVersion: kueue.x-k8s.io/v1beta2
    kind: ClusterQueue
    metadata: {name: research-borrowing}
    spec: &borrowing
      cohortName: gpus
      namespaceSelector: {}
      resourceGroups:
        - coveredResources: *covered
          flavors:
            - name: shared-cards
              resources:
                - {name: cpu, nominalQuota: 0}
                - {name: memory, nominalQuota: 0}
                - {name: aliquot.dev/memory-mib, nominalQuota: 0}
                - {name: aliquot.dev/cores, nominalQuota: 0}
                - {name: aliquot.dev/claims, nominalQuota: 0}
  - {apiVersion: kueue.x-k8s.io/v1beta2, kind: ClusterQueue, metadata: {name: product-guaranteed}, spec: *guaranteed}
  - {apiVersion: kueue.x-k8s.io/v1beta2, kind: ClusterQueue, metadata: {name: product-borrowing}, spec: *borrowing}

  - {apiVersion: v1, kind: Namespace, metadata: {name: research}}
  - {apiVersion: v1, kind: Namespace, metadata: {name: product}}
  - apiVersion: kueue.x-k8s.io/v1beta2
    kind: LocalQueue
    metadata: {name: guaranteed, namespace: research}
    spec: {clusterQueue: research-guaranteed}
  - apiVersion: kueue.x-k8s.io/v1beta2
    kind: LocalQueue
    metadata: {name: borrowing, namespace: research}
    spec: {clusterQueue: research-borrowing}
  - apiVersion: kueue.x-k8s.io/v1beta2
    kind: LocalQueue
    metadata: {name: guaranteed, namespace: product}
    spec: {clusterQueue: product-guaranteed}
  - apiVersion: kueue.x-k8s.io/v1beta2
    kind: LocalQueue
    metadata: {name: borrowing, namespace: product}
    spec: {clusterQueue: product-borrowing}
