"""Registers the engines. It only names their classes, so that the options know the choices and `--help` stays quick."""

# By the name that options and checkpoints use: the engine's module within coordinator/engines, and its class.
ENGINE_CLASSES = {
    "triton": "triton.engine:TritonEngine",
    "vllm": "vllm:Vllm",
    "sglang": "sglang:Sglang",
    "llamacpp": "llama_cpp:LlamaCpp",
    "ollama": "ollama:Ollama",
    "trtllm": "trtllm:TensorRtLlm",
    "command": "command:OwnCommand",
    "openai": "openai:RunningServer",
}
