"""The campaign for workers: several processes share one queue, under faults."""
