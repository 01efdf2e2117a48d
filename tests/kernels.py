"""Loaded by the server that ranks fork from, so that they do not each load int8's compiled kernels."""

import torch

from gradslab.comm.fused import fastest_codec

fastest_codec("int8", torch.device("cpu"))
