"""`python -m braidflow` is the `braidflow` command."""

from braidflow.cli import main

if __name__ == "__main__":
    main()
