"""How operators are computed: a folder an operator, a file an algorithm. Importing a file registers it."""

from pathlib import Path

from ..handle.cuda.nvrtc import add_include_folder
from . import attention, basic, conv

add_include_folder(Path(__file__).with_name("include"))
add_include_folder(Path(__file__).with_name("toolkit"))
