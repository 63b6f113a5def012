"""The name under which our exceptions are pickled, in every release."""

from .base.errors import *  # noqa: F403
