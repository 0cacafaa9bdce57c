"""Turns prompts into outputs: it processes inputs, runs the step loop and processes outputs."""
