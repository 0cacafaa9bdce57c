"""Implements `jaxllm batch`, which runs a file of requests and can resume at any point."""
