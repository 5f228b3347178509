"""The model on the fast path: loading, attention, loss and export."""
