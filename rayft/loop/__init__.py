"""What a training worker runs."""
