"""Further calls, inside the running group, that find when a fault shows and when it does not."""
