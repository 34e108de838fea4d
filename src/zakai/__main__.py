"""`python -m zakai`."""

from zakai.cli import main

main()
