"""Defines the kinds of request, and builds each from its params."""
