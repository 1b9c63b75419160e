"""Recognizes what `fuse` attaches to a module, without importing the code that implements it."""


class FusedCallBase:
    """The base class of `module_call.FusedCall`."""
