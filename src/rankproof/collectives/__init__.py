"""The sweep: plan (which cases), payload (what is sent and must come back), run, diagnose, shrink, verdict."""
