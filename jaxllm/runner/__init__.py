"""Runs the scheduler's plans on the device, and owns everything that lives there."""
