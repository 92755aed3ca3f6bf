"""How several test nodes share this machine's first GPU, and talk NCCL over loopback."""

ENV = {"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID", "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"}

HOST_ID = "NCCL_HOSTID"  # NCCL refuses two ranks on one GPU, unless this tells it that they are on different hosts
