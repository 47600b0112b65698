"""Where oprkit keeps files."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("OPRKIT_CACHE_DIR") or platformdirs.user_cache_dir("oprkit")).expanduser()
