profile_models: m
confirm: 2
skip_summary_reports: true
skip_detailed_reports: true
run_config_search_mode: brute
run_config_search_max_instance_count: 2
run_config_search_min_model_batch_size: 8
run_config_search_max_model_batch_size: 8
latency_budget: 100
concurrency:
- 1
- 8
