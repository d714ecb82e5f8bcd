"""Files and Python objects, read as samples."""
