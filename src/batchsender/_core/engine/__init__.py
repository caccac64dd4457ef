"""The decisions of the sender."""
