"""`python -m shardfit ...` becomes the program, for where pip's bin folder is not on PATH."""

import os
import sys

from ._errors import ShardfitError
from ._program import environment, find_program

try:
    program = find_program()
except ShardfitError as error:
    sys.exit(f"error: {error}")
os.execve(program, [program, *sys.argv[1:]], environment())
