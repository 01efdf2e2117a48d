from gradslab.ddp.stats import BucketStats, StepStats
