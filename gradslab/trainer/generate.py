"""`gradslab generate`: samples text from a checkpoint."""

from gradslab import pick_device
from gradslab.trainer.config.flags import parse_command
from gradslab.trainer.config.flags.commands import GENERATE
from gradslab.trainer.model.sampling import Sampling, generate_text
from gradslab.trainer.trained import load_trained


def main(argv: list[str]) -> int:
    flags = parse_command(argv, "generate", "Samples text from a checkpoint.", GENERATE)
    device = pick_device(flags.device)
    trained = load_trained(flags, device, "fp32" if device.type == "cpu" else None)
    sampling = Sampling(flags.temperature, flags.top_k, flags.top_p, flags.seed)
    stop = not flags.ignore_eod
    print(generate_text(trained.model, trained.tokenizer, flags.prompt, flags.tokens, sampling, stop))
    return 0
