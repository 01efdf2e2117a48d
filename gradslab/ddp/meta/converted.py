"""Transformers 5 renames, stacks or splits the saved tensors of some models as it loads them.

This applies its own rules, to one tensor at a time.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

Readers = dict[str, Callable[[], Any]]


def converted(model: Any, saved: Readers) -> Readers:
    """`saved` as `model` holds it. Tensors that no rule covers keep their names."""
    try:
        loading = import_module("transformers.core_model_loading")
        rules = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    except ImportError:  # Earlier versions convert nothing.
        return saved
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    rule_of = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    own = model.state_dict(keep_vars=True)
    readers: Readers = {}
    parts: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for key in sorted(saved, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        if pattern is None or name not in own:
            readers[key if key in own and name not in own else name] = saved[key]
        else:
            parts[name].append((key, pattern))

    def read(first: str, name: str) -> Any:
        rule = copy.deepcopy(rule_of[parts[first][0][1]])
        for key, pattern in parts[first]:
            rule.add_tensor(first, key, pattern, saved[key])
        value = rule.convert(first, model=model, config=model.config)[name]
        return value[0] if isinstance(value, list) else value

    for first, sources in parts.items():
        targets = rule_of[sources[0][1]].target_patterns
        for name in (first.replace(targets[0], target) for target in targets):
            readers[name] = partial(read, first, name)
    return readers
