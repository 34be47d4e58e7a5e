profile_models:
  m:
    engine: vllm
    model_path: some/model
    tune:
      flag:max-num-seqs:
      - 16
      - 32
confirm: 1
skip_summary_reports: true
skip_detailed_reports: true
min_duration: 2
slow_host_tolerance: 0
run_config_search_disable: true
concurrency: 4
input_length: 64
output_length: 13
