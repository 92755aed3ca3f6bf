project: spin-examples

# Folders that every job sees, isolated or not: the corpora, and what softmax1.py's steps hand to each other.
shared: [data/, out/, .venv/]

# Name your machines here, or with `spinctl create myset node0 node1`.
# sets:
#   myset:
#     nodes: [node0, ubuntu@203.0.113.7]
