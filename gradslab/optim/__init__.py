"""The sharded optimizer: fp32 masters, shards, clipping and the loss scale."""
