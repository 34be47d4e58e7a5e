# One real model: the most throughput with a p99 of at most 50 ms.
profile_models: encoder
latency_budget: 50
run_config_search_max_instance_count: 3
run_config_search_max_model_batch_size: 32
run_config_search_max_concurrency: 64
perf_analyzer_flags:
  input-data: examples/token-ids.json
time_budget: 240
