"""Everything that waits or locks."""
