# What Kueue's own configuration needs for shares. Merge it into yours.
apiVersion: config.kueue.x-k8s.io/v1beta2
kind: Configuration
integrations:
  frameworks: [batch/job, pod, deployment]
resources:
  # The webhook adds a count of cards to a Deployment's pods, and Kueue never sees it on a Job's.
  excludeResourcePrefixes: [aliquot.dev/gpu]
  # In dra mode a Deployment's pods have a claim, and Kueue refuses a class that it does not know.
  deviceClassMappings:
    - name: aliquot.dev/claims
      deviceClassNames: [aliquot.dev]
