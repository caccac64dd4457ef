"""The sender. docs/explanation/architecture.md is the map of these modules."""
