"""Runtimes on devices, one file for each runtime."""
