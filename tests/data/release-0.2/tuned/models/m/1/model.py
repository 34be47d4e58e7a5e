"""A sleeping model with settings of every kind, some of which change its answers.

Its speed is the product of the parameter `speed`, the variable TUNABLE_SPEED, and `engine.speed` in 1/engine.json or
1/engine.yaml. The parameter `answer` says how it answers.
"""

import json
import os
import re
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args):
        parameters = json.loads(args["model_config"])["parameters"]
        self.given = {key: value["string_value"] for key, value in parameters.items()}
        self.answer = self.given.get("answer", "right")
        speed = float(self.given.get("speed", 1)) * float(os.environ.get("TUNABLE_SPEED", 1))
        for path in Path(__file__).parent.glob("engine.*"):
            speed *= float(re.search(r'speed"?: ([\d.]+)', path.read_text())[1])
        self.seconds = float(self.given.get("ms", 20)) / 1000 / speed / (1 if self.answer == "right" else 2)
        self.chance = np.random.default_rng()
        self.weights = self.chance.random(4, np.float32)
        if self.answer == "refused":
            raise RuntimeError("this engine was not built")

    def execute(self, requests):
        inputs = [request.inputs()[0].as_numpy() for request in requests]
        time.sleep(self.seconds)
        inputs = [inputs[0]] * len(inputs) if "mixes_batch" in self.given else inputs
        return [pb.InferenceResponse([pb.Tensor("OUT", self.output(tensor))]) for tensor in inputs]

    def output(self, tensor):
        if self.answer == "shouted":
            return np.array([text.upper() for text in tensor.flat], object).reshape(tensor.shape)
        if "samples" in self.given:
            tensor = tensor + self.chance.normal(0, 0.3, tensor.shape).astype(np.float32)
        if "random_weights" in self.given:
            tensor = tensor * self.weights
        changed = {
            "half": lambda: tensor.astype(np.float16).astype(np.float32),
            "coarse": lambda: np.round(tensor * 8) / 8,
            "rarely_wrong": lambda: -tensor if tensor.flat[0] == 2 else 1.05 * tensor,
            "nan": lambda: tensor * np.nan,
            "short": lambda: tensor[:, :2],
            "empty": lambda: tensor[:, :0],
        }
        return changed.get(self.answer, tensor.copy)()
