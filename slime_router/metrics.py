"""The router's figures and its workers' own, as Prometheus pages."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import get_args

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from slime_router.backlog import GAUGES, Backlog
from slime_router.fleet.worker import State
from slime_router.generate.frozen import COUNTED, Models
from slime_router.generation import Json
from slime_router.stats import COUNTERS

LAG_BUCKETS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class RouterMetrics(Collector):
    """`report` gives one shard's `/stats`."""

    def __init__(self, report: Callable[[], Json], models: Models) -> None:
        self._report = report
        self._models = models
        self._backlog = Backlog({})
        self._registry = CollectorRegistry()
        self.lag = Histogram(
            "slime_router_event_loop_lag_seconds", "How late a timer ran.", buckets=LAG_BUCKETS, registry=self._registry
        )
        ProcessCollector(registry=self._registry)
        self._registry.register(self)

    def page(self, backlog: Backlog) -> str:
        self._backlog = backlog
        return generate_latest(self._registry).decode()

    def collect(self) -> Iterator[Metric]:
        report = self._report()
        for name, (description, causes) in COUNTERS.items():
            if not causes:
                yield CounterMetricFamily(f"slime_router_{name}", description, report[name])
                continue
            counter = CounterMetricFamily(f"slime_router_{name}", description, labels=["cause"])
            for cause in causes:
                counter.add_metric([cause], report[name][cause])
            yield counter
        yield GaugeMetricFamily("slime_router_in_flight", "Generations in flight.", report["in_flight"])
        yield GaugeMetricFamily("slime_router_waiting", "Those that wait for room in a KV cache.", report["waiting"])
        yield GaugeMetricFamily("slime_router_disk_bytes", "Size of the store.", report["disk_bytes"])
        yield GaugeMetricFamily("slime_router_max_disk_bytes", "Its bound.", report["max_disk_bytes"])
        yield GaugeMetricFamily("slime_router_disk_room_bytes", "Room left on its disk.", report["disk_room_bytes"])
        for name, value in self._backlog.gauges.items():
            yield GaugeMetricFamily(f"slime_router_{name}", GAUGES[name], value)
        lags = GaugeMetricFamily(
            "slime_router_reader_lag",
            "Rewarded rollouts that a reader has not passed.",
            labels=["reader", "reads", "train"],
        )
        for reader in self._backlog.readers:
            lags.add_metric([reader["name"], reader["reads"], str(reader["train"]).lower()], reader["lag"])
        yield lags
        rewards = SummaryMetricFamily("slime_router_reward", "Rewards that train, and their parts.", labels=["part"])
        for part, totals in report["rewards"].items():
            rewards.add_metric([part], totals["count"], totals["sum"])
        yield rewards
        for name, value in report["memory"].items():
            yield GaugeMetricFamily(f"slime_router_cache_{name}", f"The cache's {name.replace('_', ' ')}.", value)
        states = [worker.state for worker in self._models.policy.fleet.workers.values()]
        workers = GaugeMetricFamily("slime_router_workers", "Workers by state.", labels=["state"])
        for state in get_args(State):
            workers.add_metric([state], states.count(state))
        yield workers
        yield from self._of_frozen_models(report["frozen_models"])

    def _of_frozen_models(self, reports: Json) -> Iterator[Metric]:
        for name in COUNTED:
            counter = CounterMetricFamily(f"slime_router_frozen_{name}", "By frozen model.", labels=["model"])
            for model, report in reports.items():
                counter.add_metric([model], report[name])
            yield counter
        unscored = GaugeMetricFamily(
            "slime_router_unscored_rollouts", "Those that wait for a teacher.", labels=["model"]
        )
        workers = GaugeMetricFamily("slime_router_frozen_workers", "Workers by state.", labels=["model", "state"])
        for name, frozen in self._models.frozen.items():
            unscored.add_metric([name], reports[name]["unscored_rollouts"])
            states = [worker.state for worker in frozen.served.fleet.workers.values()]
            for state in get_args(State):
                workers.add_metric([name, state], states.count(state))
        yield from (unscored, workers)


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
