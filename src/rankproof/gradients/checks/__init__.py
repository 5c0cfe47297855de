"""From records to findings. Nothing here imports torch."""
