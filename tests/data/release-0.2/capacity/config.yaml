model_repository: models
profile_models: m
confirm: 1
skip_summary_reports: true
skip_detailed_reports: true
min_duration: 2
slow_host_tolerance: 0
run_config_search_disable: true
concurrency: 2
constraints:
  perf_latency_p90:
    max: 100
target_rate: 300
