"""The extension modules, which setup.py builds from pyx/, and their stubs."""
