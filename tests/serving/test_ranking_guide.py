"""Runs docs/guides/ranking.md: a shop that ranks through `occfm serve`, and whose worker learns from it."""

import re
import shlex
import tomllib
from types import SimpleNamespace

import numpy as np

from occfm_worker.settings.root import load_settings
from tests.support.backtests import occfm
from tests.support.deployment import Deployment, now_ms
from tests.support.java import CHECKOUT
from tests.support.serving import running_server
from tests.support.topics import create_topics, unique_name

PAGE = (CHECKOUT / "docs/guides/ranking.md").read_text("utf-8")
ROUNDS, REQUESTS, SHOWN = 5, 100, 3
ITEMS = [{"id": f"i{number}", "category": f"c{number % 4}"} for number in range(20)]
CHANCE_OF_CATEGORY = {"c0": 0.7, "c1": 0.1, "c2": 0.05, "c3": 0.05}


def block(language, number=0):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[number]


def test_the_shop_learns_from_its_own_rankings_and_gets_a_verdict(bootstrap, tmp_path):
    topics = {name: f"{unique_name()}-{name}" for name in ("impressions", "clicks")}
    create_topics(bootstrap, dict.fromkeys(topics.values(), 1))
    settings = {
        key: value for key, value in tomllib.loads(block("toml")).items() if key.startswith(("l", "i"))
    }
    settings |= {"topics.features": topics["impressions"], "topics.labels": topics["clicks"]}
    settings |= {"kafka.create_topics": True, "publish.interval": "50ms"}
    settings["labels"]["idle"] = "1h"  # With a visitor a minute, five minutes may pass without a click.
    clock = SimpleNamespace(now_s=now_ms() / 1000 - 86_400)
    random = np.random.default_rng(0)

    with Deployment(bootstrap, tmp_path, settings) as shop:
        worker = shop.start_here()
        server = shop.enter_context(running_server(load_settings(shop.config)))
        worker.wait_for(lambda: server.ask("/readyz")[0] == 200, "a model that has learned nothing")
        code = block("python").replace("localhost:9092", bootstrap)
        code = code.replace("localhost:8501/v1/models/shop", f"127.0.0.1:{server.port}{server.model}")
        for name, topic in topics.items():
            code = code.replace(f'log("{name}"', f'log("{topic}"')
        service = {}
        exec(code, service)
        service["time"] = SimpleNamespace(time=lambda: clock.now_s)

        def visit():
            clock.now_s += 60
            candidates = [ITEMS[index] for index in random.permutation(len(ITEMS))[:10]]
            user = {"id": f"u{random.integers(5)}", "country": "NO"}
            request_id, shown = service["choose"](user, candidates, SHOWN)
            chances = [CHANCE_OF_CATEGORY[item["category"]] / (1 + place) for place, item in enumerate(shown)]
            for item, chance in zip(shown, chances, strict=True):
                if random.random() < chance:
                    service["note_click"](request_id, item)
            return sum(chances)

        expected_clicks = []
        for done in range(1, ROUNDS + 1):
            expected_clicks.append(np.mean([visit() for _ in range(REQUESTS)]))
            assert service["producer"].flush(60) == 0
            worker.wait_for_total("learned", SHOWN * (done * REQUESTS - 40))
            worker.wait_for_total("events", 10 * done * REQUESTS)
            version = worker.status.shards[0].version
            worker.wait_for(lambda: server.ask(server.model)[1]["model_version"] >= version, "the new model")  # noqa: B023

        # At random a request gets 0.41 clicks, and at best 1.07.
        assert expected_clicks[-1] > 0.8
        assert worker.total("not_shown") == 7 * ROUNDS * REQUESTS
        assert worker.status.shards[0].statistics.recent_group_auc > 0.55
        worker.stop()

        command = block("sh", 1).replace("shop.toml", str(shop.config))
        done = occfm(
            *shlex.split(command.replace("report.html", str(tmp_path / "report.html")))[1:], "--json"
        )
    result = done.result
    assert (result["warnings"], result["lists"]["holds_position"]) == ([], True)
    assert result["group_auc_interval"][0] > 0.5
    assert "Its AUC within lists is" in done.err
    assert "Within lists" in (tmp_path / "report.html").read_text("utf-8")
