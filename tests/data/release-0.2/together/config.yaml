model_repository: models
profile_models:
- a
- b
confirm: 1
skip_summary_reports: true
skip_detailed_reports: true
min_duration: 2
slow_host_tolerance: 0
run_config_profile_models_concurrently_enable: true
run_config_search_disable: true
concurrency: 2
