"""`python -m ptec`."""

from ptec.cli import main

main()
