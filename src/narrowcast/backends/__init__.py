"""Reading and writing models, in a folder for each framework. Nothing here decides."""
