# For llm-d's modelservice chart. Install it once for each model, and the releases share cards.
modelArtifacts:
  name: Qwen/Qwen2.5-7B-Instruct
  uri: hf://Qwen/Qwen2.5-7B-Instruct
  size: 20Gi
  labels: {llm-d.ai/model: chat}
# The chart then asks for nvidia.com/gpu, which aliquot reads in both modes. Its own claims would get no share.
accelerator: {type: nvidia, dra: false}
decode:
  podAnnotations:
    aliquot.dev/memory: 24Gi
    aliquot.dev/cores: "50"
  containers:
    - name: vllm
      image: vllm/vllm-openai:latest
      modelCommand: vllmServe
      args: [--gpu-memory-utilization=0.9]
      mountModelVolume: true
prefill:
  create: false
