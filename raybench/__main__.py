"""`python -m raybench`."""

from raybench.cli.main import main

main()
