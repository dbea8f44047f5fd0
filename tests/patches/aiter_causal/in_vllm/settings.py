"""Process-wide settings. Import this module before torch and Triton."""

import gc
import os

os.environ["TRITON_INTERPRET"] = "1"
gc.set_threshold(300_000)
