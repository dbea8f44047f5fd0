# The tests in in_torch/ need torch, so test_in_torch.py runs them in vLLM's environments.
collect_ignore = ["in_torch"]
