"""Ways to lose less accuracy, in a file each."""
