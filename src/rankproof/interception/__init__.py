"""Seeing into a user's unchanged script: its collectives, lines, tensors and models. `grad` and `guard` share it."""
