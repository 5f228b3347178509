"""What a run stores so that it can be resumed, evaluated and exported."""
