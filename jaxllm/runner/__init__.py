"""Runs each scheduled step on the device, and owns everything that lives there."""
