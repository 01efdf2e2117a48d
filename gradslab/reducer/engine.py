from gradslab.ddp.handle import Reducer, attach, detach, reducer_of
