"""Chooses how a run uses the hardware."""
