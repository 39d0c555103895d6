"""Stage 2: every model with one factor changed at a time. A target of `ray submit`."""

from raybench.cli.stage import run_stage

if __name__ == "__main__":
    run_stage(2)
