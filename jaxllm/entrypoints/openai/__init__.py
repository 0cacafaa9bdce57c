"""Translates OpenAI's requests and responses, for batch files and for the server."""
