"""Stands in for a model on a GPU. It only waits, and all such models on one server take turns as on one device."""

import fcntl
import json
import os
import time

import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        parameters = json.loads(args["model_config"])["parameters"]
        self.batch_s, self.item_s = (float(parameters[key]["string_value"]) / 1000 for key in ("batch_ms", "item_ms"))
        self.device = os.open(f"/proc/{os.getppid()}", os.O_RDONLY)  # Something of the server's, to lock.

    def execute(self, requests: list) -> list:
        sounds = [request.inputs()[0].as_numpy() for request in requests]
        fcntl.flock(self.device, fcntl.LOCK_EX)
        time.sleep(self.batch_s + self.item_s * sum(map(len, sounds)))
        fcntl.flock(self.device, fcntl.LOCK_UN)
        return [pb.InferenceResponse([pb.Tensor("score", sound[:, :1].copy())]) for sound in sounds]
