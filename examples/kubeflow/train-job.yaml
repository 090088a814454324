# Trainer takes any resource with "gpu" in its name for the number of cards. Only aliquot.dev/gpu has it.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata: {name: fine-tune}
spec:
  runtimeRef: {name: torch-distributed}
  trainer:
    numNodes: 1
    image: your-cuda-image
    command: [torchrun, train.py]
    resourcesPerNode:
      limits:
        cpu: 4
        memory: 16Gi
        aliquot.dev/gpu: 1
        aliquot.dev/memory-mib: 12288
        aliquot.dev/cores: 50
