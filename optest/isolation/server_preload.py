"""Imported first by each fork server, to silence the imports that follow."""

import os
import warnings

warnings.simplefilter("ignore")
for _descriptor in (1, 2):
    os.dup2(os.open(os.devnull, os.O_WRONLY), _descriptor)
