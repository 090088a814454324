# These Deployments serve two vLLM models from one card. Each vLLM sees its share as the whole card,
# so --gpu-memory-utilization is a fraction of the share.
apiVersion: v1
kind: List
items:
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: chat}
    spec:
      selector:
        matchLabels: {app: chat}
      template:
        metadata:
          labels: {app: chat}
          annotations:
            aliquot.dev/memory: 24Gi
            aliquot.dev/cores: "70"
        spec:
          containers:
            - name: vllm
              image: vllm/vllm-openai:latest
              command: [vllm, serve, Qwen/Qwen2.5-7B-Instruct, --gpu-memory-utilization=0.9]
              ports: [{containerPort: 8000}]
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: draft}
    spec:
      selector:
        matchLabels: {app: draft}
      template:
        metadata:
          labels: {app: draft}
          annotations:
            aliquot.dev/memory: 4Gi
            aliquot.dev/cores: "30"
        spec:
          containers:
            - name: vllm
              image: vllm/vllm-openai:latest
              # The fraction is lower here, because the CUDA context takes a large part of such a small share.
              command: [vllm, serve, Qwen/Qwen2.5-0.5B-Instruct, --gpu-memory-utilization=0.8]
              ports: [{containerPort: 8000}]
