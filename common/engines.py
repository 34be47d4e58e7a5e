"""The words in which the coordinator tells an agent about an engine."""

TRITON = "triton"
# These two engines are also the launch modes of all but Triton.
COMMAND = "command"  # A server with OpenAI's API that an agent starts.
OPENAI = "openai"  # One that is already running.

# What a server with OpenAI's API is asked for. The last two give no tokens.
CHAT, COMPLETIONS, EMBEDDINGS, RERANK = ENDPOINTS = ("chat", "completions", "embeddings", "rerank")
POOLING = (EMBEDDINGS, RERANK)
ENDPOINT_PATHS = {CHAT: "/chat/completions", COMPLETIONS: "/completions", EMBEDDINGS: "/embeddings", RERANK: "/rerank"}

CONFIG_FILE = "config.pbtxt"  # Of a model in a repository.

# These stand in a command for what only the agent knows. The scratch folder is removed when the server has ended.
PORT, MODEL_PATH, SCRATCH = "{port}", "{model_path}", "{scratch}"
URL, MODEL = "{url}", "{model}"  # Likewise, in the user's evaluation of a server.

# What an engine's own metrics may tell. The first four are gauges, and the rest counters.
KV_USE, WAITING, RUNNING, ACCEPTED_SHARE = "kv_use", "waiting", "running", "accepted_share"
PREEMPTED, DRAFTED, ACCEPTED, CACHE_QUERIES, CACHE_HITS = "preempted", "drafted", "accepted", "queried", "hit"

# What a line of a server's log, or of an error that it answers with, may mean.
SMALL_CACHE = "small_cache"  # Too little memory is left for the KV cache.
SHARE_NOT_FREE = "share_not_free"  # Less of a GPU's memory is free than it was told to take.
NO_MEMORY = "no_memory"
SHORT_CONTEXT = "short_context"
CUT_PROMPT = "cut_prompt"  # It read only a part of a prompt, and answered as if all were well.
NO_PROGRAM = "no_program"
UNREADABLE_MODEL = "unreadable_model"
MISSING_MODEL = "missing_model"
OWN_ERROR = "own_error"  # It failed by itself, and was not killed.
HARMLESS = "harmless"  # Text that only looks like an error.


def endpoint_of(url: str) -> str:
    """Returns the endpoint whose path a URL ends with, or nothing."""
    return next((endpoint for endpoint, path in ENDPOINT_PATHS.items() if url.endswith(path)), "")
