"""Holds a model's tensor names and shapes against its `config.json`, by rules that suit any architecture.

No rule knows an architecture. Each takes a number that the config declares, and fails only if the tensors contradict it
in a way that nothing else in the config explains. `judge.check_config` is the way in.
"""
