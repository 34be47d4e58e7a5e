# One real model: the most throughput with a p99 of at most 50 ms, over its weights and threads too.
# int8 changes the embeddings, so it wins only under a constraint such as `output_cosine: {min: 0.9}`.
profile_models:
  encoder:
    tune:
      parameters.weights: [fp32, int8]
      parameters.threads: [1, 2]
latency_budget: 50
run_config_search_max_instance_count: 3
run_config_search_max_model_batch_size: 32
run_config_search_max_concurrency: 64
perf_analyzer_flags:
  input-data: out/token-ids.json
time_budget: 200
