# These are values for llm-d's modelservice chart. Install that chart once for each model, and the models share cards.
modelArtifacts:
  name: Qwen/Qwen2.5-7B-Instruct
  uri: hf://Qwen/Qwen2.5-7B-Instruct
  size: 20Gi
  labels: {llm-d.ai/model: chat}
# With dra set to false, llm-d asks for nvidia.com/gpu, which aliquot understands in both of its modes.
# A ResourceClaim that llm-d made itself would get no share.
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
