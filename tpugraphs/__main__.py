"""`python -m tpugraphs`."""

from tpugraphs.cli import main

if __name__ == "__main__":
    main()
