"""Device kernels, which take and return arrays. Nothing here imports jaxllm."""
