"""Sleeps as a model on an accelerator works, so its right figures can be worked out. It can also misbehave.

A batch takes `own` time, which instances overlap, and `device` time, which they take in turn.
"""

import fcntl
import json
import os
import random
import struct
import time

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        self.given = {key: value["string_value"] for key, value in config["parameters"].items()}
        self.instances = sum(group["count"] for group in config["instance_group"])
        self.max_batch = config["max_batch_size"]
        folder = args["model_repository"]
        self.device = os.open(os.path.dirname(folder) if "shares_device" in self.given else folder, os.O_RDONLY)
        log = os.environ.get("NVML_STUB_WORK")
        self.gpu_log = log and os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        self.first_run, self.runs, self.sizes = None, 0, set()
        self.answered, self.leaked = 0, []
        self.fault = self.given.get("fault")
        if self.fault == "import":
            import no_such_package  # noqa: F401
        time.sleep(self.number("load_s"))
        if self.fault == "hang_at_load":
            time.sleep(3600)
        if self.instances * max(1, self.max_batch) > self.number("memory", float("inf")):
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        if self.max_batch > self.number("engine_limit", float("inf")):
            limit = self.given["engine_limit"]
            raise RuntimeError(
                f"specified max-batch {self.max_batch} but TensorRT engine only supports max-batch {limit}"
            )
        if "needs_variable" in self.given:
            os.environ[self.given["needs_variable"]]

    def number(self, name, default=0.0):
        return float(self.given.get(name, default))

    def execute(self, requests):
        tensors = [request.inputs()[0].as_numpy() for request in requests]
        if "journal" in self.given:  # When each request came, and its first value.
            journal = os.open(self.given["journal"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
            os.write(journal, "".join(f"{time.monotonic()} {tensor.flat[0]}\n" for tensor in tensors).encode())
            os.close(journal)
        items = sum(map(len, tensors)) if self.max_batch else 1
        self.misbehave(tensors, items)
        factor = self.slowness(items)
        items = self.max_batch if "padded" in self.given else items
        own_ms = self.number("own_ms") + items * self.number("own_ms_per_item")
        own_ms += self.number("stall_ms") if random.random() < self.number("stall_share") else 0
        own_ms += sum(float(tensor.flat[0]) for tensor in tensors) if "input_is_ms" in self.given else 0
        time.sleep(factor * own_ms / 1000)
        burn_until = time.thread_time() + self.number("cpu_ms") / 1000
        while time.thread_time() < burn_until:
            pass
        if device_ms := self.number("device_ms") + items * self.number("device_ms_per_item"):
            fcntl.flock(self.device, fcntl.LOCK_EX)
            if self.gpu_log:
                began = time.monotonic()
                os.write(self.gpu_log, struct.pack("dd", began, began + factor * device_ms / 1000))
            time.sleep(factor * device_ms / 1000)
            fcntl.flock(self.device, fcntl.LOCK_UN)
        if "calls" in self.given:
            for tensor in tensors:
                inputs = [pb.Tensor("IN", tensor)]
                pb.InferenceRequest(
                    model_name=self.given["calls"], inputs=inputs, requested_output_names=["OUT"]
                ).exec()
        if self.fault == "empty":
            tensors = [np.zeros((len(tensor), 0), np.float32) for tensor in tensors]
        return [self.answer(tensor) for tensor in tensors]

    def answer(self, tensor):
        self.answered += 1
        if self.answered > self.number("fail_after", self.answered):
            return pb.InferenceResponse(error=pb.TritonError("the sleeper has run out of sheep"))
        if "rejects" in self.given and tensor.flat[0] == self.number("rejects"):
            return pb.InferenceResponse(error=pb.TritonError(f"the sleeper rejects this row: {tensor.tolist()}"))
        if "fail_every" in self.given and self.answered % self.number("fail_every") == 0:
            return pb.InferenceResponse(error=pb.TritonError("the sleeper overslept"))
        return pb.InferenceResponse([pb.Tensor("OUT", tensor)])

    def exists(self, name):
        return name in self.given and os.path.exists(self.given[name])

    def slowness(self, items):
        self.first_run = self.first_run or time.monotonic()
        factor = float(os.environ.get("SLEEPER_SLOWDOWN", 1)) * (1 + self.number("crowding") * (self.instances - 1))
        factor *= (3 if self.exists("slow_while") else 1) * (
            1 + self.number("ageing") * (time.monotonic() - self.first_run)
        )
        if items > self.number("cliff_at", float("inf")):
            factor *= self.number("cliff")
        if time.monotonic() - self.first_run < self.number("slow_start_s"):
            factor *= 4
        if items not in self.sizes:
            self.sizes.add(items)
            time.sleep(self.number("compile_ms") / 1000)
        return factor

    def misbehave(self, tensors, items):
        self.runs += 1
        self.leaked.append(b"x" * round(1000 * self.number("leak_kb")))
        if items > self.number("crash_above", items) or (self.exists("crash_while") and self.answered > 20):
            os._exit(1)
        if "expects" in self.given and tensors[0].flat[0] != self.number("expects"):
            raise ValueError("this model rejects made-up input")
        if self.runs <= self.number("healthy_runs"):
            return
        if self.fault == "raise":
            raise ValueError("the sleeper woke up angry")
        if self.fault == "hang":
            time.sleep(3600)
        if self.fault == "die":
            os._exit(1)
