"""Builds the benchmark's PyTorch models, with random weights.

Each function imports its own packages, so that a missing package affects only the models that need it.
"""

import gc
import random
from collections.abc import Callable

import torch
from torch.nn import functional

from harness.timing import Step

DEVICE = "cuda"
HALF = torch.bfloat16


def start() -> None:
    """Creates the context and loads cuBLAS, at a time when all the workers can do so in parallel."""
    square = torch.ones(64, 64, device=DEVICE, dtype=HALF)
    (square @ square).sum().item()


def build(model: str) -> Step:
    """Builds the model with this name from `catalog.MODELS`, and returns its step."""
    step: Step = globals()[model]()
    return step


def release_memory(has_dropped_models: bool) -> None:
    """Returns PyTorch's cached memory to the card, for the other workers to use."""
    if has_dropped_models:
        gc.collect()
    torch.cuda.empty_cache()


class Replay:
    """Replays `forward` as a CUDA graph at each call, as serving engines do."""

    def __init__(self, forward: Callable[[], torch.Tensor]) -> None:
        # The graph holds only the weights' addresses, so this reference must keep the weights alive.
        self.forward = forward
        # Run the model before capturing it. Libraries allocate on first use, which a capture forbids.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.no_grad(), torch.cuda.stream(side):
            forward()
            forward()
        torch.cuda.synchronize()
        self.graph = torch.cuda.CUDAGraph()
        with torch.no_grad(), torch.cuda.graph(self.graph):
            self.output = forward()

    def __call__(self) -> object:
        self.graph.replay()
        return self.output.item()


def gpt2_training(layers: int = 12, batch: int = 8, length: int = 1024) -> Step:
    """Trains GPT-2 small, with a vocabulary of 8192, in mixed precision."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=8192, n_layer=layers, bos_token_id=0, eos_token_id=0)
    with torch.device(DEVICE):
        model = GPT2LMHeadModel(config)
        tokens = torch.randint(config.vocab_size, (batch, length))
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step() -> object:
        with torch.autocast(DEVICE, HALF):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.item()

    return step


def decoder_graph(layers: int = 18, heads: int = 16, inner: int = 5632) -> Step:
    """Decodes one token for each of four sequences, with a model of 1B parameters, as a CUDA graph."""
    batch, head_width, history = 4, 128, 256
    width = heads * head_width

    def weights(*shape: int) -> torch.Tensor:
        return 0.02 * torch.randn(shape, device=DEVICE, dtype=HALF)

    def layer() -> Callable[[torch.Tensor], torch.Tensor]:
        project, merge = weights(3 * width, width), weights(width, width)
        widen, narrow = weights(2 * inner, width), weights(width, inner)
        keys, values = weights(2, batch, heads, history, head_width)

        def apply(state: torch.Tensor) -> torch.Tensor:
            projected = functional.linear(functional.rms_norm(state, (width,)), project)
            query, keys[:, :, -1], values[:, :, -1] = projected.view(batch, 3, heads, head_width).unbind(1)
            attended = functional.scaled_dot_product_attention(query.unsqueeze(2), keys, values)
            state = state + functional.linear(attended.reshape(batch, width), merge)
            gate, signal = functional.linear(functional.rms_norm(state, (width,)), widen).chunk(2, -1)
            return state + functional.linear(functional.silu(gate) * signal, narrow)

        return apply

    stack = [layer() for _ in range(layers)]
    embedded, vocabulary = weights(batch, width), weights(32000, width)

    def forward() -> torch.Tensor:
        state = embedded
        for apply in stack:
            state = apply(state)
        return functional.linear(state, vocabulary).argmax(-1).sum()

    return Replay(forward)


def decoder_eager(layers: int = 24) -> Step:
    """Decodes two tokens with a Llama of 0.4B parameters.

    The host is the bottleneck, so any cost that a limiter adds to a launch shows in the step time.
    """
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=1024,
        intermediate_size=4096,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=4,
    )
    with torch.device(DEVICE):
        model = LlamaForCausalLM(config).to(HALF).eval()
        prompt = torch.randint(3, config.vocab_size, (1, 64))
    mask = torch.ones_like(prompt)

    def step() -> object:
        tokens = model.generate(
            prompt, attention_mask=mask, min_new_tokens=2, max_new_tokens=2, do_sample=False, pad_token_id=0
        )
        return tokens[0, -1].item()

    return step


def bert_varied(layers: int = 12, tokens_per_batch: int = 24000) -> Step:
    """Runs BERT-base on batches of changing shape but about equal work, which gives many kinds of launch."""
    from transformers import BertConfig, BertModel

    config, shapes = BertConfig(num_hidden_layers=layers), random.Random(0)
    with torch.device(DEVICE):
        model = BertModel(config).to(HALF).eval()
        tokens = torch.randint(config.vocab_size, (192, config.max_position_embeddings))

    def step() -> object:
        batch = shapes.randint(48, len(tokens))
        # cuDNN's attention would compile a plan for each new shape. The other models keep it.
        was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)
        try:
            with torch.no_grad():
                return model(tokens[:batch, : tokens_per_batch // batch]).pooler_output.sum().item()
        finally:
            torch.backends.cuda.enable_cudnn_sdp(was_enabled)

    return step


def resnet_graph(side: int = 224) -> Step:
    """Runs ResNet-50 on one image, as a CUDA graph. That leaves most multiprocessors idle."""
    from torchvision.models import resnet50

    with torch.device(DEVICE):
        model = resnet50().to(HALF, memory_format=torch.channels_last).eval()
        image = torch.randn(1, 3, side, side, dtype=HALF).to(memory_format=torch.channels_last)
    return Replay(lambda: model(image).argmax())


def matmul(side: int = 8192) -> Step:
    """Computes eight large matrix products, which fill the card."""
    left, right, product = torch.randn(3, side, side, device=DEVICE, dtype=HALF)

    def step() -> object:
        for _ in range(8):
            torch.mm(left, right, out=product)
        return product[0, 0].item()

    return step
