"""Converts between text and tokens: prompts, detokenizing, stop strings and logprobs."""
