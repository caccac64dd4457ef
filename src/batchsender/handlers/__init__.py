"""The built-in handlers. Each needs the extra of its name."""
