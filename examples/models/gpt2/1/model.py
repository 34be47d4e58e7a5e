"""distilgpt2 in plain numpy. It picks the likeliest token each time, and sends each as it comes."""

from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb
from safetensors.numpy import load_file
from tokenizers import Tokenizer

LAYERS, HEADS, CONTEXT = 6, 12, 1024
Cache = dict[int, tuple[np.ndarray, np.ndarray]]  # The keys and values of each layer.


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        here = Path(__file__).parent
        self.tokenizer = Tokenizer.from_file(str(here / "tokenizer.json"))
        stored = load_file(str(here / "weights.safetensors"))
        self.weights = {name.removeprefix("transformer."): value for name, value in stored.items()}

    def execute(self, requests: list["pb.InferenceRequest"]) -> None:
        for request in requests:
            prompt = pb.get_input_tensor_by_name(request, "text_input").as_numpy().flat[0].decode(errors="replace")
            count = min(int(pb.get_input_tensor_by_name(request, "max_tokens").as_numpy().flat[0]), CONTEXT // 2)
            sender, ids, cache = request.get_response_sender(), self.tokenizer.encode(prompt).ids[-CONTEXT // 2 :], {}
            for _ in range(count):
                ids = [self.next_token(ids, cache)]
                text = self.tokenizer.decode(ids, skip_special_tokens=False).encode()
                sender.send(pb.InferenceResponse([pb.Tensor("text_output", np.array([text], object))]))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def next_token(self, ids: list[int], cache: Cache) -> int:
        start = cache[0][0].shape[1] if cache else 0
        x = self.weights["wte.weight"][ids] + self.weights["wpe.weight"][start : start + len(ids)]
        for layer in range(LAYERS):
            x = x + self.attend(self.normalise(x, f"h.{layer}.ln_1"), layer, start, cache)
            wide = self.project(self.normalise(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
            gelu = 0.5 * wide * (1 + np.tanh(0.7978846 * (wide + 0.044715 * wide * wide * wide)))
            x = x + self.project(gelu, f"h.{layer}.mlp.c_proj")
        return int(np.argmax(self.weights["wte.weight"] @ self.normalise(x[-1], "ln_f")))

    def attend(self, x: np.ndarray, layer: int, start: int, cache: Cache) -> np.ndarray:
        queries, keys, values = (
            self.project(x, f"h.{layer}.attn.c_attn").reshape(len(x), 3, HEADS, -1).transpose(1, 2, 0, 3)
        )
        if layer in cache:
            keys, values = (np.concatenate(pair, axis=1) for pair in zip(cache[layer], (keys, values), strict=True))
        cache[layer] = (keys, values)
        scores = queries @ keys.transpose(0, 2, 1) / np.float32(queries.shape[-1] ** 0.5)
        scores[:, np.arange(keys.shape[1]) > start + np.arange(len(x))[:, None]] = -1e9
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = (shares / shares.sum(-1, keepdims=True)) @ values
        return self.project(mixed.transpose(1, 0, 2).reshape(len(x), -1), f"h.{layer}.attn.c_proj")

    def project(self, x: np.ndarray, name: str) -> np.ndarray:
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def normalise(self, x: np.ndarray, name: str) -> np.ndarray:
        centred = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + np.float32(1e-5))
        return centred * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]
