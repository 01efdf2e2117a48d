"""Lightning has up to four unrelated DDPStrategy classes. This derives one of ours from each.

A *host* is the package whose Trainer or Fabric is given the strategy.
"""

from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

from gradslab import UsageError
from gradslab.optional import require


class Host(NamedTuple):
    package: str
    is_fabric: bool
    class_name: str
    """Of our class for it. The first host that is installed also has it as GradslabStrategy."""


HOSTS = (
    Host("lightning.pytorch", False, "LightningStrategy"),
    Host("pytorch_lightning", False, "PytorchLightningStrategy"),
    Host("lightning.fabric", True, "FabricStrategy"),
    Host("lightning_fabric", True, "LightningFabricStrategy"),
)

_classes: dict[Host, Any] = {}


def _is_installed(host: Host) -> bool:
    try:
        return find_spec(host.package) is not None
    except ImportError:
        return False


def build_classes(trainer_side: type, fabric_side: type) -> dict[str, Any]:
    """Our classes by name. Each host knows them under its registered names, and accepts GradslabStrategy."""
    first = next(filter(_is_installed, HOSTS), HOSTS[0])
    modules = {first: require(f"{first.package}.strategies", "GradslabStrategy", "lightning")}
    for host in HOSTS:
        with suppress(ImportError):
            modules[host] = import_module(f"{host.package}.strategies")
    _classes.clear()
    for host, stock in modules.items():
        side, name = fabric_side if host.is_fabric else trainer_side, host.class_name
        members = {"__module__": __package__, "__doc__": side.__doc__, "host": host}
        made: Any = type("GradslabStrategy" if host is first else name, (side, stock.DDPStrategy), members)
        made.register_strategies(stock.STRATEGY_REGISTRY if host.is_fabric else stock.StrategyRegistry)
        _classes[host] = made
        if host is not first:
            stock.Strategy.register(_classes[first])
            _classes[first].register(made)
    return {host.class_name: made for host, made in _classes.items()} | {"GradslabStrategy": _classes[first]}


def class_for(strategy: Any, precision: object, is_fabric: bool) -> Any:
    """The class that `strategy` must have for the host that hands it this precision plugin."""
    roots = {kind.__module__.partition(".")[0] for kind in type(precision).__mro__}
    found = (h for h in _classes if h.is_fabric == is_fabric and h.package.partition(".")[0] in roots)
    if (host := next(found, strategy.host)) == strategy.host:
        return type(strategy)
    if type(strategy) not in _classes.values():
        raise UsageError(
            f"{type(strategy).__name__} derives from the strategy for {strategy.host.package}, and was given "
            f"to {host.package}. Derive it from {__package__}.{host.class_name}."
        )
    return _classes[host]
