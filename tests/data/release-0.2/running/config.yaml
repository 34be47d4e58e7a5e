profile_models:
  m:
    engine: openai
    url: http://127.0.0.1:44385
confirm: 1
skip_summary_reports: true
skip_detailed_reports: true
min_duration: 2
slow_host_tolerance: 0
concurrency:
- 1
- 2
input_length: 64
output_length: 13
