"""Stage 1: every model with the base recipe. A target of `ray submit`."""

from raybench.cli.stage import run_stage

if __name__ == "__main__":
    run_stage(1)
