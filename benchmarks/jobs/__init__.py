"""Races the jobs that researchers run every day, on real text."""
