"""Every private torch name that the package uses.

Only `core` is imported with the package. `fuse` and the backend import the other modules at their
first use, so that the ops work on a torch that lacks one of those names.
"""
