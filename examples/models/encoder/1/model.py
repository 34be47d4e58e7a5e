"""all-MiniLM-L6-v2 on onnxruntime: token ids in, one sentence embedding out."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import triton_python_backend_utils as pb

PADDING = 0


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        given = {name: one["string_value"] for name, one in json.loads(args["model_config"])["parameters"].items()}
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(given["threads"])
        weights = Path(__file__).with_name(f"{given['weights']}.onnx")
        self.session = onnxruntime.InferenceSession(str(weights), options)

    def execute(self, requests: list["pb.InferenceRequest"]) -> list["pb.InferenceResponse"]:
        parts = [pb.get_input_tensor_by_name(request, "input_ids").as_numpy() for request in requests]
        ids = np.concatenate(parts)
        mask = (ids != PADDING).astype(np.int64)
        states = self.session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[0]
        means = (states * mask[:, :, None]).sum(1) / np.maximum(1, mask.sum(1, keepdims=True))
        answers = np.split(means.astype(np.float32), np.cumsum([len(part) for part in parts])[:-1])
        return [pb.InferenceResponse([pb.Tensor("embedding", answer)]) for answer in answers]
