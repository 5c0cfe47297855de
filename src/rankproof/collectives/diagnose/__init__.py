"""Why a buffer is wrong, and which failures share a cause."""
