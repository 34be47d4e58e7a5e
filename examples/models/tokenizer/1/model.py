"""Text in, token ids out. One length for all lets the encoder batch them."""

from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb
from tokenizers import Tokenizer

LENGTH = 16


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self.tokenizer = Tokenizer.from_file(str(Path(__file__).with_name("tokenizer.json")))
        self.tokenizer.enable_truncation(LENGTH)
        self.tokenizer.enable_padding(length=LENGTH)

    def execute(self, requests: list["pb.InferenceRequest"]) -> list["pb.InferenceResponse"]:
        responses = []
        for request in requests:
            texts = pb.get_input_tensor_by_name(request, "text").as_numpy().flat
            ids = [self.tokenizer.encode(text.decode(errors="replace")).ids for text in texts]
            responses.append(pb.InferenceResponse([pb.Tensor("input_ids", np.array(ids, np.int64))]))
        return responses
