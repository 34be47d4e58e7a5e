"""The engines that can serve a model, by the names that options and checkpoints give them."""

TRITON = "triton"
VLLM, SGLANG, LLAMACPP = "vllm", "sglang", "llamacpp"
COMMAND = "command"  # Any server with OpenAI's API that an agent starts.
OPENAI = "openai"  # One that is already running.
ENGINE_NAMES = (TRITON, VLLM, SGLANG, LLAMACPP, COMMAND, OPENAI)

# These stand in a command for what only the agent knows.
PORT, MODEL_PATH = "{port}", "{model_path}"

TITLES = {TRITON: "Triton", VLLM: "vLLM", SGLANG: "SGLang", LLAMACPP: "llama.cpp"}


def title(engine: str) -> str:
    """Returns what to call an engine's server within a sentence."""
    return TITLES.get(engine, "the server")
