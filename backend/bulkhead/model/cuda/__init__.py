"""The model on an NVIDIA GPU. All but `device.py` and `graphs.py` also runs on the CPU, under TRITON_INTERPRET=1."""
