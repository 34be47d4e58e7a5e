# distilgpt2, streaming: the most tokens per second with the first token within a second.
profile_models:
  gpt2:
    parameters:
      concurrency: 1, 2, 4
      input_length: 8, 32
      output_length: 8
objectives: [output_token_throughput]
constraints:
  time_to_first_token_p99: {max: 1000}
run_config_search_max_instance_count: 2
triton_server_environment:
  OPENBLAS_NUM_THREADS: 1
