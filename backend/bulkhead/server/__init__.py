"""The Triton models. Only this package imports triton_python_backend_utils."""

import sys

# Triton's stub puts the working directory on the path, where any `random.py` or `six.py` would replace a library.
sys.path[:] = [entry for entry in sys.path if entry]
