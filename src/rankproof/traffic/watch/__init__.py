"""Hooks in the script's process: each framework's calls, the optimizer's steps, and the writing of files."""
