"""Turns `EngineArgs` into a model configuration, a memory plan and a model runner."""
