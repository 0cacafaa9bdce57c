"""Turns logits into sampled tokens and logprobs, with pure functions."""
