# AICR runs this check after it installs aliquot. An agent is ready only if no other driver hands out its node's
# cards, so the check also finds a device plugin that was left on.
apiVersion: chainsaw.kyverno.io/v1alpha1
kind: Test
metadata: {name: aliquot-health-check}
spec:
  timeouts: {assert: 5m}
  steps:
    - name: agents-and-webhook-are-ready
      try:
        - assert:
            resource:
              apiVersion: apps/v1
              kind: DaemonSet
              metadata: {name: aliquot-agent, namespace: aliquot-system}
              status:
                (numberReady > `0` && numberReady == desiredNumberScheduled): true
        - assert:
            resource:
              apiVersion: apps/v1
              kind: Deployment
              metadata: {name: aliquot-webhook, namespace: aliquot-system}
              status:
                (readyReplicas > `0`): true
