"""`gradslab bench`: the same workloads beside torch DDP and the other peers."""
