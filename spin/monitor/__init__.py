"""`top` and `plot`: how nodes and jobs are doing."""
