"""The same as `ltood evaluate`; see --help."""

from ltood.cli import main

if __name__ == "__main__":
    main("evaluate")
