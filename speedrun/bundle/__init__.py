"""Write a run as one script, from the project's own source text."""
