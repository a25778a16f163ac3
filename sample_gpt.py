"""Load a run's final weights, and print text from them: python sample_gpt.py FILE|DIR --prompt "Once upon"."""

import math
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from older_gpt import OlderGPT
from speedrun.data.shards import VOCABULARIES
from speedrun.data.tokenizing import load_gpt2_encoding
from speedrun.errors import Refusal, brief_errors
from speedrun.run.checkpoints import WEIGHTS_FILE, load_tensors
from speedrun.run.options import Parser, add_sample_options
from train_gpt import GPT, Attention


def load_model(path: str | Path) -> tuple[nn.Module, dict[str, int]]:
    """The model, in float32 on the CPU, and its sizes."""
    path = Path(path, WEIGHTS_FILE) if Path(path).is_dir() else Path(path)
    if not path.exists():
        raise Refusal(f"{path} does not exist. A run with --save-weights or --checkpoint-dir writes it when it ends.")
    saved = load_tensors(path, "final weights")
    try:
        sizes, weights = saved["sizes"], saved["model"]
        layers = len({name.split(".")[1] for name in weights if name.startswith("blocks.")})
        vocab_size, width = weights["embed.weight"].shape  # not as stated, so that a small file cannot ask for more
        model = (OlderGPT if saved["older_model"] else GPT)(vocab_size, layers, width, min(sizes["head_dim"], width))
        model.load_state_dict(weights)
    except (KeyError, TypeError, ValueError, RuntimeError):
        raise Refusal(f"the weights in {path} do not fit the model of train_gpt.py.") from None
    return model, sizes


class KVCache:
    """A layer's `attend` for a text that comes a token at a time, after a first pass of any length."""

    def __init__(self, layer: Attention) -> None:
        self.layer, self.past = layer, list[Tensor]()

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if not self.past:
            self.past = [k, v]
            return Attention.attend(self.layer, q, k, v)
        k, v = self.past = [torch.cat(pair, dim=1) for pair in zip(self.past, (k, v), strict=True)]
        q, k = self.layer.rotate(q.expand_as(k))[:, -1:], self.layer.rotate(k)  # so q is turned as the last position
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, scale=self.layer.scale)
        return self.layer.proj(mixed.transpose(1, 2).flatten(-2))


def next_logits(model: nn.Module, tokens: list[int], window: int) -> Iterator[Tensor]:
    """Of the token after `tokens`, which the caller lengthens by one each time. A full window keeps its later half."""
    device, start = next(model.parameters()).device, max(0, len(tokens) - window)
    layers: list[Any] = [layer for layer in model.modules() if isinstance(layer, Attention)]
    try:
        while True:
            for layer in layers:
                layer.attend = KVCache(layer)
            unseen = tokens[start:]
            while len(tokens) - start <= window:
                yield model(torch.tensor([unseen], device=device))[0, -1]
                unseen = tokens[-1:]
            start = len(tokens) - (window + 1) // 2
    finally:
        for layer in layers:
            del layer.attend


@torch.no_grad()
def continue_tokens(
    model: nn.Module, tokens: list[int], count: int, window: int, end: int, temperature: float
) -> list[int]:
    """`end` is the last real token; the vocabulary is padded beyond it."""
    tokens = list(tokens)
    for padded in islice(next_logits(model, tokens, window), count):
        logits = padded[: end + 1].double()
        exp_logits = ((logits - logits.max()) / max(temperature, 1e-9)).exp()
        tokens.append(int(torch.multinomial(exp_logits, 1)))
    return tokens


def main() -> None:
    add_sample_options(parser := Parser(prog="speedrun sample", allow_abbrev=False))
    options = parser.parse_args()
    if not 0 <= options.temperature < math.inf:
        raise Refusal(f"--temperature must be at least 0, not {options.temperature}.")
    model, sizes = load_model(options.weights)
    gpt2 = None if sizes["vocab_size"] == VOCABULARIES["bytes"].padded_size else load_gpt2_encoding()
    end = VOCABULARIES["gpt2" if gpt2 else "bytes"].end_of_text
    prompt = gpt2.encode_ordinary(options.prompt) if gpt2 else list(options.prompt.encode(errors="replace"))
    torch.seed() if options.seed is None else torch.manual_seed(options.seed)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    tokens = continue_tokens(model, [end, *prompt], options.tokens, sizes["seq_len"], end, options.temperature)[1:]
    pieces = (b"\n\n" if t == end else gpt2.decode_single_token_bytes(t) if gpt2 else bytes([t]) for t in tokens)
    text = b"".join(pieces).decode(errors="replace")
    # A model can emit any byte, and a terminal would obey the control codes.
    shown = "".join(letter if letter.isprintable() or letter in "\n\t" else "�" for letter in text)
    sys.stdout.buffer.write(f"{shown}\n".encode())


if __name__ == "__main__":
    with brief_errors():
        main()
