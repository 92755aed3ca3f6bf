"""Spin's program on a node. Standard library only, Python 3.8, and it never imports `spin`.

The protocol and the records that both sides share live here too.
"""
