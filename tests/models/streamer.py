"""Streams tokens at known times, for many requests at once, and ends with an empty response."""

import json
import threading
import time

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args):
        parameters = json.loads(args["model_config"])["parameters"]
        self.given = {key: float(value["string_value"]) for key, value in parameters.items()}

    def execute(self, requests):
        for request in requests:
            threading.Thread(target=self.stream, args=(request,), daemon=True).start()

    def stream(self, request):
        inputs = {tensor.name(): tensor.as_numpy().flat[0] for tensor in request.inputs()}
        words = len(inputs["text_input"].split()) if "text_input" in inputs else 0
        each = int(self.given.get("tokens_per_response", 1))
        sender = request.get_response_sender()
        due = time.monotonic() + (self.given["first_ms"] + words * self.given.get("ms_per_word", 0)) / 1000
        while "endless" in self.given and not sender.is_cancelled():
            sender.send(pb.InferenceResponse([pb.Tensor("text_output", np.array([b"word" * 50_000], object))]))
        for _ in range(int(inputs.get("max_tokens", 8)) // each):
            time.sleep(max(0, due - time.monotonic()))
            sender.send(pb.InferenceResponse([pb.Tensor("text_output", np.array([b"word"] * each, object))]))
            due += each * self.given["next_ms"] / 1000
        sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
