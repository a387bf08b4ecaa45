"""The router's figures and its workers' own, as Prometheus pages."""

from collections.abc import Iterable, Mapping
from typing import get_args

from prometheus_client import CollectorRegistry, Gauge, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from slime_router.core.sampling import Json
from slime_router.fleet.worker import State
from slime_router.generate.frozen import Models
from slime_router.generate.served_model import ServedModel
from slime_router.server.metrics.backlog import BACKLOG_GAUGES, Backlog

# Each gauge's help text, and then its labels.
GAUGES: dict[str, tuple[str, ...]] = {name: (description,) for name, description in BACKLOG_GAUGES.items()} | {
    "in_flight": ("Generations in flight.",),
    "waiting": ("Generations that wait for room in a KV cache.",),
    "disk_bytes": ("Size of the store.",),
    "max_disk_bytes": ("The store's bound.",),
    "disk_room_bytes": ("Room left on the store's disk.",),
    **{f"cache_{name}": (f"The cache's {name}.",) for name in ("bytes", "max_bytes", "tokens", "turns", "rollouts")},
    "reader_lag": ("Rewarded rollouts that a reader has not passed.", "reader", "reads", "train"),
    "workers": ("Workers by state.", "state"),
    "frozen_workers": ("Workers by frozen model and state.", "model", "state"),
    "unscored_rollouts": ("Rollouts that wait for a teacher.", "model"),
}


def gauges_page(report: Json, backlog: Backlog, models: Models) -> bytes:
    """How one shard stands now. `report` is its part of `/stats`."""
    registry = CollectorRegistry()
    gauges = {
        name: Gauge(name, description, labels, namespace="slime_router", registry=registry)
        for name, (description, *labels) in GAUGES.items()
    }
    values = report | backlog.gauges | {f"cache_{name}": value for name, value in report["memory"].items()}
    for name in gauges.keys() & values.keys():
        gauges[name].set(values[name])
    for reader in backlog.readers:
        gauges["reader_lag"].labels(reader["name"], reader["reads"], str(reader["train"]).lower()).set(reader["lag"])
    _count_workers(gauges["workers"], models.policy)
    for name, frozen in models.frozen.items():
        gauges["unscored_rollouts"].labels(name).set(report["frozen_models"][name]["unscored_rollouts"])
        _count_workers(gauges["frozen_workers"], frozen.served, name)
    return generate_latest(registry)


def _count_workers(gauge: Gauge, served: ServedModel, *labels: str) -> None:
    states = [worker.state for worker in served.fleet.workers.values()]
    for state in get_args(State):
        gauge.labels(*labels, state).set(states.count(state))


class _Families(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def merge_pages(pages: Mapping[str, str], label: str) -> bytes:
    """Several Prometheus pages as one, each series labelled with the page that it came from."""
    merged: dict[str, Metric] = {}
    unreadable = GaugeMetricFamily(
        "slime_router_metrics_unreadable", "Sources whose metrics could not be had.", labels=[label]
    )
    for source, page in pages.items():
        try:
            families = list(text_string_to_metric_families(page))
        except (ValueError, IndexError):
            families = []
        unreadable.add_metric([source], not families)
        for family in families:
            samples = [sample._replace(labels=sample.labels | {label: source}) for sample in family.samples]
            family.samples = []
            merged.setdefault(family.name, family).samples += samples
    return generate_latest(_Families([*merged.values(), unreadable]))
