"""The command line: it translates arguments and calls the jobs."""
