"""Run one frozen script over planned seeds, and turn the outcome into a ranking or a record."""
