"""The manual's alert rules, under promtool, on the series that a real router has."""

import asyncio
import json
import subprocess

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.harness import ROOT

pytestmark = pytest.mark.slow

RULES = ROOT / "docs/alerts.yml"
RISING, FLAT = "0+1x70", "{}+0x70".format
# A run that is well, in minutes. Any other series stays 0.
WELL = {
    'workers{state="healthy"}': FLAT(1),
    'frozen_workers{model="teacher",state="healthy"}': FLAT(1),
    'unscored_rollouts{model="teacher"}': FLAT(3),
    "in_flight": FLAT(9),
    "wanted_groups": FLAT(4),
    "disk_bytes": FLAT(90),
    "max_disk_bytes": FLAT(100),
    "turns_total": RISING,
    'outcomes_total{cause="rewarded"}': RISING,
    'groups_read_total{cause="taken"}': RISING,
}
SICK = {
    "RouterDown": {"in_flight": "9 stale"},
    "ShardDown": {'metrics_unreadable{shard="1"}': FLAT(1)},
    "NoWorker": {'workers{state="healthy"}': FLAT(0)},
    "WorkerLost": {'workers{state="stale"}': FLAT(1)},
    "FleetLeftPaused": {"paused_seconds": "0+60x70", "turns_total": FLAT(5)},
    "GenerationsHang": {"turns_total": FLAT(5)},
    "TrainerStarved": {'groups_read_total{cause="taken"}': FLAT(5)},
    "GroupStuck": {"oldest_group_seconds": FLAT(9000)},
    "EpisodeStuck": {"oldest_episode_seconds": FLAT(9000)},
    "TeacherDown": {'frozen_workers{model="teacher",state="healthy"}': FLAT(0)},
    "DiskFull": {"disk_full": FLAT(1)},
    "StoreStalled": {"store_stalled_seconds": FLAT(60)},
    "StoreFillsUp": {"undelivered_rollouts": RISING},
    "StoreRefuses": {"refused_for_room_total": RISING},
    "Overloaded": {"refused_for_load_total": RISING},
    "RolloutsDropped": {'dropped_from_disk_total{cause="undelivered"}': RISING},
    "TurnsNotStored": {'tokens_left_out_total{cause="not_stored"}': RISING},
    "TurnsNotRecorded": {'unrecorded_total{cause="passed_through"}': RISING},
    "TokensMasked": {'tokens_masked_total{cause="nan_stop"}': RISING},
    "EpisodesFail": {'outcomes_total{cause="failed"}': RISING},
    "GroupsWasted": {'groups_read_total{cause="stale"}': RISING},
    "RepliesIdentical": {"identical_groups_total": RISING},
}


def name_of(sample):
    labels = ",".join(f'{name}="{value}"' for name, value in sorted(sample.labels.items()))
    return sample.name.removeprefix("slime_router_") + (f"{{{labels}}}" if labels else "")


async def test_each_rule_fires_on_its_trouble_and_on_no_other(rig, worker, tmp_path):
    router = await rig.router(worker, worker_urls=(worker.url, f"teacher={(await rig.worker()).url}"))
    families = text_string_to_metric_families((await router.get("/metrics")).content.decode())
    real = {name_of(one): FLAT(0) for family in families for one in family.samples if one.name.startswith("slime_")}
    only_with_shards = {'metrics_unreadable{shard="1"}'}
    assert {name for series in (WELL, *SICK.values()) for name in series} - real.keys() == only_with_shards
    [group] = yaml.safe_load(RULES.read_text())["groups"]
    assert [rule["alert"].removeprefix("SlimeRouter") for rule in group["rules"]] == list(SICK)

    def case(alert, changes):
        series = [{"series": f"slime_router_{name}", "values": one} for name, one in (real | WELL | changes).items()]
        firing = [{"labels": f'{{alertname="SlimeRouter{alert}"}}', "value": 1}] if alert else []
        check = {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": "65m",
            "exp_samples": firing,
        }
        return {"interval": "1m", "input_series": series, "promql_expr_test": [check]}

    cases = [case(None, {}), *(case(alert, changes) for alert, changes in SICK.items())]
    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": cases}))
    for arguments in (("check", "rules", RULES), ("test", "rules", tmp_path / "tests.yml")):
        done = await asyncio.to_thread(
            subprocess.run, [ROOT / "scripts/promtool", *arguments], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
