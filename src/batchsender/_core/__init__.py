"""The sender. docs/architecture.md is the map of these modules."""
