"""What runs inside a rank, beside the script, and writes its records."""
