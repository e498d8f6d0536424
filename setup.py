"""Lists the packages. pyproject.toml cannot both find them and add `configs/`, which lies outside `ltood/`."""

from setuptools import find_packages, setup

setup(packages=[*find_packages(include=["ltood*"]), "ltood.configs"])
