# This Kubeflow TrainJob asks for its share as resources. Kubeflow Trainer reads the number of cards from any resource
# with "gpu" in its name. Among aliquot's resources only aliquot.dev/gpu has that, so the count comes out right.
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
