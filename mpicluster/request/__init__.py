"""From keywords, defaults and specs to the frozen request."""

from .building import build
from .frozen import DEFAULT_POOL, GroupRequest, Request, Resources

__all__ = ["DEFAULT_POOL", "GroupRequest", "Request", "Resources", "build"]
