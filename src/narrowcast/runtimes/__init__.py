"""What runs a model, and the files that each runtime takes."""
