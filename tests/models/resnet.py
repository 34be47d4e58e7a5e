"""ResNet-50 in PyTorch, in half precision on a GPU. Its weights are random, which leaves its speed as it is."""

import numpy as np
import torch
import torchvision
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        on_gpu = args["model_instance_kind"] == "GPU"
        self.device = f"cuda:{args['model_instance_device_id']}" if on_gpu else "cpu"
        self.precision = torch.float16 if on_gpu else torch.float32
        torch.set_num_threads(1)
        torch.manual_seed(0)
        self.network = torchvision.models.resnet50(zero_init_residual=True).eval().to(self.device, self.precision)

    @torch.inference_mode()
    def execute(self, requests):
        images = [pb_utils.get_input_tensor_by_name(request, "image").as_numpy() for request in requests]
        batch = torch.from_numpy(np.concatenate(images)).to(self.device).permute(0, 3, 1, 2)
        logits = self.network(batch.to(self.precision) / 255).float().cpu().numpy()
        parts = np.split(logits, np.cumsum([len(image) for image in images])[:-1])
        return [pb_utils.InferenceResponse([pb_utils.Tensor("logits", part)]) for part in parts]
