"""The Triton models. Only this package imports triton_python_backend_utils."""

import gc
import sys

# Triton's stub puts the working directory on the path, where any `random.py` or `six.py` would replace a library.
sys.path[:] = [entry for entry in sys.path if entry]
# Until a model has loaded and tunes the collector. Importing torch makes no garbage, but 0.7 s went to looking for it.
gc.set_threshold(100_000)
