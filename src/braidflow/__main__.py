"""`python -m braidflow` is the `braidflow` command."""

from braidflow._tools.cli.app import main

if __name__ == "__main__":
    main()
