"""One module for each service. `open_queue` imports the one that a URL names."""
