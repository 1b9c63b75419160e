"""The two ways in which a capture fails: by design, and by a bug in this package."""

import logging
import warnings

logger = logging.getLogger("torch_paddle_ops")
logger.addHandler(logging.NullHandler())


class UnsupportedGraphError(Exception):
    """The module must run unfused. The message completes a sentence that starts with its name."""


def warn_internal_error(error: BaseException) -> None:
    logger.error("fuse failed", exc_info=error)
    warnings.warn(
        f"torch_paddle_ops.fuse failed with {error!r}, so the model or a submodule runs unfused. "
        "Its results are not affected. The logger 'torch_paddle_ops' has the traceback.",
        RuntimeWarning,
        stacklevel=2,
    )
