from gradslab.ddp.hooks import GradBucket, do_nothing
