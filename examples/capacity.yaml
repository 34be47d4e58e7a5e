# 2,000 requests a second within 80 ms: what do I deploy? The log has the shape of the traffic, and its inputs.
profile_models: embed
traffic: out/requests.jsonl.gz
latency_budget: 80
target_rate: 2000
run_config_search_max_instance_count: 2
run_config_search_max_model_batch_size: 32
time_budget: 420
