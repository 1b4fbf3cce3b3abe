"""`datasets.load`. Its pipeline is in `load.py`."""
