"""The disk spool. Only a sender that is given one imports this."""
