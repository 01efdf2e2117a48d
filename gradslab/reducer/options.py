from gradslab.ddp.options import Options
