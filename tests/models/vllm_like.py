"""Behaves as Triton's vLLM backend does: settings in model.json, a prefix cache, joined tokens and its own counts."""

import json
import threading
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb

JOINED = 3


class TritonPythonModel:
    def initialize(self, args):
        settings = json.loads(Path(__file__).with_name("model.json").read_text())
        if settings["max_num_seqs"] > 64:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        self.slots, self.cache = threading.Semaphore(settings["max_num_seqs"] // 8), set()

    def execute(self, requests):
        for request in requests:
            threading.Thread(target=self.stream, args=(request,), daemon=True).start()

    def stream(self, request):
        inputs = {tensor.name(): tensor.as_numpy().flat[0] for tensor in request.inputs()}
        sampling, prompt = json.loads(inputs.get("sampling_parameters", "{}")), inputs["text_input"]
        left = sampling.get("max_tokens", 16) if sampling.get("ignore_eos") else 2
        sender = request.get_response_sender()
        with self.slots:
            due, count = time.monotonic() + (0.005 if prompt in self.cache else 0.06), 1
            self.cache.add(prompt)
            while left:
                time.sleep(max(0, due - time.monotonic()))
                tensors = [pb.Tensor("text_output", np.array([b" word" * count], object))]
                for name, value in (("num_output_tokens", count), ("num_input_tokens", len(prompt.split()))):
                    if inputs.get(f"return_{name}"):
                        tensors.append(pb.Tensor(name, np.array([value], np.uint32)))
                sender.send(pb.InferenceResponse(tensors))
                left -= count
                count = min(JOINED, left)
                due += count * 0.005
        sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
