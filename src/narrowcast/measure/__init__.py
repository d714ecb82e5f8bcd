"""Quality and timing."""
