"""Translates OpenAI's and vLLM's requests and responses, for batch files and for the server."""
