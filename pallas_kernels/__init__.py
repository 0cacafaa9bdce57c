"""Device kernels: arrays in, arrays out. Nothing here imports jaxllm."""
