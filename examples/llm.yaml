# A help desk's chats on SmolLM2-135M under llama.cpp, with its weights in two precisions: the most tokens a second,
# with limits on the first token and between tokens. The demo fetches the files, and adds llama-server as --command.
profile_models:
  smollm2:
    engine: llamacpp
    tune:
      weights:
        f16: {model_path: out/smollm2-f16.gguf}
        q8: {model_path: out/smollm2-q8_0.gguf}
conversations_file: out/chats.jsonl
constraints:
  time_to_first_token_avg: {max: 3000}
  inter_token_latency_avg: {max: 400}
concurrency: [1, 4]
max_starts: 5
