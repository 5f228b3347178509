"""What a worker runs: the step loop and evaluation."""
