"""What a run says about the flags that it has accepted and does not act on."""

from itertools import groupby

from gradslab.trainer.config.flags import foreign
from gradslab.trainer.config.flags.parser import HINTS, REFUSED
from gradslab.trainer.config.flags.settings import Flags
from gradslab.trainer.config.flags.training import MUON

_OF_MINDSPEED = (
    *("enable_hf2mg_convert", "handler_name", "no_shared_storage", "use_ascend_coc", "use_ascend_mc2"),
    *("use_fused_swiglu", "use_fused_rotary_pos_emb", "use_fused_rmsnorm", "swap_attention"),
)


def flag_notices(flags: Flags) -> list[str]:
    given = [flag for flag in (*HINTS, *REFUSED) if flag.key in flags.given]
    layout = [flag for flag in foreign.MODEL_PARALLEL if not flag.neutral]
    idle = [
        flags.spellings[flag.key]
        for flag in given
        if (flag.kind == "hint" and not flag.told) or flag.beside or flag in layout or flag.key == "data_impl"
    ]
    notices = []
    if idle:
        notice = f"These flags only tune Megatron's own code, and have no effect here: {' '.join(idle)}."
        if any("ckpt" in name for name in idle):
            notice += " Checkpoints are saved in gradslab's own format; Megatron's are read."
        notices.append(notice)
    for instead, group in groupby((flag for flag in given if flag.told), lambda flag: flag.help):
        notices.append(f"Without effect here: {' '.join(flag.name for flag in group)}. {instead}")
    if flags.optimizer != "muon" and (unused := [flag.name for flag in MUON if flag.key in flags.given]):
        notices.append(f"Without --optimizer muon, these have no effect: {' '.join(unused)}.")
    ascend = [key for key in _OF_MINDSPEED if key in flags.given]
    if ascend and "dialect" not in flags.given:
        notices.append(
            f"{flags.spellings[ascend[0]]} is not NVIDIA's flag, but the run follows NVIDIA's rules. For a"
            " script of MindSpeed-LLM or ModelLink, add --dialect mindspeed-llm."
        )
    return notices
