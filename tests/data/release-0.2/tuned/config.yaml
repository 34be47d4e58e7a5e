model_repository: models
profile_models:
  m:
    tune:
      parameters.speed:
      - 1
      - 2
      parameters.answer:
      - right
      - zeros
confirm: 1
skip_summary_reports: true
skip_detailed_reports: true
min_duration: 2
slow_host_tolerance: 0
run_config_search_disable: true
concurrency: 2
