"""`jaxllm batch`: a file of requests to a file of results, resumable at any point."""
