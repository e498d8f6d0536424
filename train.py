"""The same as `ltood train`; see --help."""

from ltood.cli import main

if __name__ == "__main__":
    main("train")
