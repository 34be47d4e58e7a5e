# A tokenizer in front of the encoder. The members are found from the ensemble's config.
profile_models: embed
latency_budget: 100
run_config_search_max_instance_count: 2
run_config_search_max_model_batch_size: 32
run_config_search_max_concurrency: 64
perf_analyzer_flags:
  input-data: examples/sentences.json
time_budget: 240
