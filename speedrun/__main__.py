from speedrun.cli import run_speedrun

run_speedrun()
