collect_ignore = ["in_vllm"]  # test_in_vllm.py runs those in vLLM's interpreter
