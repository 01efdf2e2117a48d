"""`torch.sim`: the part of `torch.cuda` that device-generic code uses."""

import torch

from tests.simdev.native import library

_initialized = True
_SYNC_DEBUG_MODES = ["default", "warn", "error"]

Stream, Event = torch.Stream, torch.Event
current_device = torch.accelerator.current_device_index
set_device = torch.accelerator.set_device_index
current_stream = torch.accelerator.current_stream
set_stream = torch.accelerator.set_stream
synchronize = torch.accelerator.synchronize
empty_cache = torch.accelerator.empty_cache
mem_get_info = torch.accelerator.get_memory_info
memory_stats = torch.accelerator.memory_stats
memory_allocated = torch.accelerator.memory_allocated
max_memory_allocated = torch.accelerator.max_memory_allocated
reset_peak_memory_stats = torch.accelerator.reset_peak_memory_stats


def is_available():
    return True


def is_initialized():
    return True


def _lazy_init():
    """Without it, torch 2.11 takes the device for unused, and `synchronize` does nothing."""


def _is_in_bad_fork():
    return False


def device_count():
    return library().sim_device_count()


def get_device_name(device=None):
    return "simulated accelerator"


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16]


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else index


def device(device):
    return torch.accelerator.device_index(_index(device))


def stream(stream):
    return stream


def _generator(device=None):
    return torch.ops.sim.default_generator(_index(device))


def manual_seed(seed):
    _generator().manual_seed(seed)


def manual_seed_all(seed):
    for index in range(device_count()):
        _generator(index).manual_seed(seed)


def get_rng_state(device=None):
    return _generator(device).get_state()


def set_rng_state(state, device=None):
    _generator(device).set_state(state)


def is_current_stream_capturing():
    return bool(library().sim_capture())


def set_sync_debug_mode(mode):
    library().sim_set_sync_debug_mode(mode if isinstance(mode, int) else _SYNC_DEBUG_MODES.index(mode))


def get_sync_debug_mode():
    return library().sim_get_sync_debug_mode()
