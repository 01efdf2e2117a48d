"""Every private or version-dependent torch call of the library. None may fail at import."""

from gradslab._torch.autograd import *
from gradslab._torch.checkpoint import *
from gradslab._torch.compiler import *
from gradslab._torch.groups import *
from gradslab._torch.loaders import *
from gradslab._torch.modules import *
from gradslab._torch.optimizers import *
from gradslab._torch.tensors import *
