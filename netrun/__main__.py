"""`python -m netrun` is the `netrun` command."""

from netrun.cli import main

if __name__ == "__main__":
    main()
