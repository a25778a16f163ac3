"""What each command of `speedrun` does with its options. A module is imported only when its command is given."""
