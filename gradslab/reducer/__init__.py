"""Released import paths, which programs and pickled modules name. The code is in `gradslab.ddp`."""
