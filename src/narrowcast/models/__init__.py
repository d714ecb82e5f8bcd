"""The model that a user names, and the one that is saved."""
