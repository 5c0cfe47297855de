"""Runs a script that is written for NCCL and CUDA on gloo and the CPU."""
