# SmolLM2-135M under llama.cpp: the most tokens a second, with limits on the first token and between tokens.
# The demo adds the paths of the program and the model, as --command and --model-path.
profile_models:
  smollm2:
    engine: llamacpp
input_length: 16
output_length: 8
constraints:
  time_to_first_token_avg: {max: 5000}
  inter_token_latency_avg: {max: 600}
max_starts: 6
