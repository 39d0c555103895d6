"""`raybench report`."""

from raybench.cli import options


def report(study: options.Study) -> None:
    """Write the report of a finished or running study."""
    from raybench.api.report import report as write_report

    print(f"Report: {write_report(study)}")
