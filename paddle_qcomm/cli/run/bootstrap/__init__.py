"""The folder through which `qcomm run` reaches other Python processes. It may hold nothing else.

It is on their PYTHONPATH, and `paddle_qcomm.pth` puts it first. Where pip has not installed that
file, another `sitecustomize` can hide ours, and `paddle.py` steps in.
"""
