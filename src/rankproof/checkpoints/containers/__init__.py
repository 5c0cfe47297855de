"""The ways in which bytes are wrapped, which several formats share. Nothing read here is trusted."""
