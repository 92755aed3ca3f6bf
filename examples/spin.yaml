project: spin-examples

# Name your machines here, or with `spinctl create myset node0 node1`.
# sets:
#   myset:
#     nodes: [node0, ubuntu@203.0.113.7]

# For nodes that have no PyTorch yet:
# setup: {run: python3 -m venv .venv && .venv/bin/pip install -r requirements.txt, when: [requirements.txt]}
# activate: . .venv/bin/activate

# Folders that every job sees, isolated or not: the corpora, and what softmax1.py's steps hand to each other.
shared: [data/, out/, .venv/]

# No node has all of a sharded save. Spin copies each to a second node, so that a run survives the loss of a disk.
checkpoints: [ckpt/shards, shards]

# `spinctl task myset experiment` runs the softmax1 experiment. Each arm takes one GPU, if there is one.
tasks:
  init: python softmax1.py init
  train: &arm
    run: torchrun softmax1.py train
    needs: [init]
    max_gpus: 1
    timeout: 24h
    optional_secrets: [WANDB_API_KEY]
  train-softmax1:
    <<: *arm
    run: torchrun softmax1.py train --softmax1
  sample: {run: python softmax1.py sample, needs: [train], max_gpus: 1, timeout: 5m}
  sample-softmax1: {run: python softmax1.py sample --softmax1, needs: [train-softmax1], max_gpus: 1, timeout: 5m}
  kurtosis: {run: python softmax1.py kurtosis, needs: [train, train-softmax1]}
  experiment: {run: ls out/softmax1, needs: [sample, sample-softmax1, kurtosis]}
  upload-weights:
    run: python softmax1.py upload-weights
    needs: [train, train-softmax1]
    secrets: [AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY]
    optional_secrets: [AWS_SESSION_TOKEN, AWS_ENDPOINT_URL, AWS_ENDPOINT]
