"""Stage 0: zero-shot scores and linear probes. A target of `ray submit`."""

from raybench.cli.stage import run_stage

if __name__ == "__main__":
    run_stage(0)
