"""The sender for programs with no event loop, and its hooks for exit and fork."""
