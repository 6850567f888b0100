"""Divisions and categories, systems that are served remotely, and speculative decoding."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from support.inference import drafted, errors_of, infer, message_of, served

from trainbench.compare.inference import inference_members
from trainbench.config.compose import compose_inference
from trainbench.config.inference import System
from trainbench.config.inference_division import departures
from trainbench.core.errors import BadInput, InfrastructureError
from trainbench.inference.analysis.cost import ranked
from trainbench.inference.division import checked_departures, division_of
from trainbench.inference.speculation import evidence

OFFICIAL = ("preset=llama2-70b", "dataset.path=open_orca.pkl", "system=endpoint")
HERE, ELSEWHERE = "system.url=http://127.0.0.1:8000/v1", "system.url=http://gpu1:8000/v1"


def division(*overrides):
    config = compose_inference([*OFFICIAL, *overrides])
    return division_of(config, checked_departures(config))


def test_an_official_preset_is_closed_and_from_another_node_network():
    assert division(HERE, "accuracy.target=99.9", "system.concurrency=8", "qps=3") == "closed"
    assert division(HERE, "division=open") == "open"
    assert division(ELSEWHERE) == "network"
    assert division("system.serve=server {host} {port}", "remote=true", "launcher=ray") == "network"
    assert division("system.serve=server {port}", "remote=true") == "closed"


@pytest.mark.parametrize(
    ("host", "launcher", "expected"),
    [
        ("0.0.0.0", "local", "closed"),
        ("[::]", "local", "closed"),
        ("192.0.2.1", "local", "closed"),
        ("192.0.2.2", "local", "network"),
        ("192.0.2.1", "ray", "network"),
    ],
)
def test_an_address_of_loadgens_own_machine_is_no_network(monkeypatch, host, launcher, expected):
    interfaces = {"eth0": [SimpleNamespace(address="192.0.2.1")]}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: interfaces)
    assert division(f"system.url='http://{host}:8000/v1'", f"launcher={launcher}") == expected


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("limit.tpot_ms=300", "limit.tpot_ms is 300.0, and the rules have 200.0"),
        ("limit.percentile=90", "limit.percentile"),
        ("sampling.temperature=1", "sampling.temperature"),
        ("traffic.output_tokens=64", "traffic.output_tokens"),
        ("accuracy.target=90", "accuracy.target is 90, and the rules have 99 or 99.9"),
        ("accuracy.targets.rouge1.reference=1", "accuracy.targets.rouge1.reference"),
        ("duration_s=599", "duration_s"),
        ("seed=1", "seed is 1, and the rules have no value"),
        ("compliance=off", "compliance"),
        ("system.loaded_samples=16", "loaded_samples"),
        ("system.extra.max_tokens=8", "system.extra sets max_tokens"),
        ("system.agreement=0.1", "system.agreement is below 0.8"),
        ("dataset._target_=mine.Data", "dataset._target_"),
        ("category=edge", "the edge category has no scenario server"),
    ],
)
def test_a_changed_rule_is_open_or_refused(override, named):
    (found,) = departures(compose_inference([*OFFICIAL, HERE, override]))
    assert named in found
    with pytest.raises(BadInput, match="not in the closed division"):
        division(HERE, override, "division=closed")


@pytest.mark.parametrize(
    ("preset", "override", "is_closed"),
    [
        ("resnet50", "system.processing.size.shortest_edge=64", False),
        ("retinanet", "system.side=400", False),
        ("whisper", "system.decoding.max_new_tokens=20", False),
        ("bert", "system.loading.config.num_hidden_layers=2", False),
        ("stable-diffusion-xl", "system.decoding.num_inference_steps=4", False),
        ("wan-2.2-t2v-a14b", "system.reference.decoding.num_inference_steps=4", False),
        ("bert", "system.loading.attn_implementation=sdpa", True),
        ("resnet50", "system.dtype=float16", True),
    ],
)
def test_an_option_that_changes_the_work_is_open(preset, override, is_closed):
    words = [f"preset={preset}", "dataset.path=data", "scenario=offline", "system.model=/mine"]
    named = [found.split()[0] for found in departures(compose_inference([*words, override]))]
    assert named == ([] if is_closed else [override.partition("=")[0]])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*OFFICIAL, HERE, "division=network"], "on different nodes"),
        ([*OFFICIAL, ELSEWHERE, "division=closed"], "it is division=network"),
        (["preset=llama2-70b", "division=closed"], "lacks the official data set"),
        (["preset=doubling", "division=closed"], "none of the official presets"),
        ([*served(), "remote=true", "launcher=ray"], "must listen on {host}"),
    ],
)
def test_a_division_that_cannot_be_met_is_refused_at_once(overrides, message):
    with pytest.raises(BadInput, match=message):
        drafted(*overrides)


def test_a_remote_system_gives_the_same_answers_and_is_ranked_only_in_its_category(tmp_path):
    common = ("system=doubler", "scenario=offline", "compliance=off")
    near = infer(tmp_path / "near", *common, "system.reference=null")
    far = infer(tmp_path / "far", *common, "remote=true", f"accuracy.reference_run={tmp_path}/near")
    assert (far.accuracy.score, far.final.loadgen.valid, far.division) == (1, True, "open")
    assert len(ranked([near, far])) == 2
    for name, value in (("division", "closed"), ("category", "edge")):
        other = far.replace(basis=far.basis | {name: value})
        with pytest.raises(BadInput, match=f"differ in {name}"):
            ranked([near, other])
        sides = [inference_members("", one, None).sides["inference"][0] for one in (near, other)]
        assert sides[0].figure.work != sides[1].figure.work


def test_a_remote_systems_tokens_are_timed_at_loadgen(tmp_path):
    words = ("system=talker", "system.step_s=0.01", "system.reference=null", "compliance=off")
    result = infer(tmp_path, *words, "remote=true", "qps=40", "limit.percentile=50", "duration_s=1")
    times = result.final.measurement.times
    assert not errors_of(result)
    assert times["ttft"].median >= 0.01
    assert times["latency"].median >= 0.01 * result.output_tokens


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        ("system.fault=raise", BadInput, "out of order"),
        ("system.fault=unreadable", BadInput, "a damaged file"),
        pytest.param("system.fault=crash", InfrastructureError, "Aborted", marks=pytest.mark.slow),
        ("system.dely_s=1", BadInput, "Did you mean delay_s"),
    ],
)
def test_a_remote_systems_failure_is_named(tmp_path, fault, kind, message):
    with pytest.raises(kind, match=message):
        infer(tmp_path, "system=doubler", "system.reference=null", "remote=true", fault)


@pytest.mark.parametrize(
    ("page", "text", "is_speculating"),
    [
        ("metrics", 'vllm:spec_decode_num_draft_tokens_total{engine="0"} 12.0\n', True),
        ("metrics", 'vllm:spec_decode_num_draft_tokens_total{engine="0"} 0.0\n', False),
        ("metrics", 'vllm:spec_decode_num_draft_tokens_created{engine="0"} 1.7e+09\n', False),
        ("metrics", 'sglang:spec_accept_rate{tp_rank="0"} 0.55\n', True),
        ("get_server_info", '{"speculative_algorithm": "EAGLE"}', True),
        ("get_server_info", '{"speculative_algorithm": null}', False),
        ("slots", '[{"id":0,"speculative":true}]', True),
        ("slots", '[{"id":0,"speculative":false}]', False),
    ],
)
def test_a_servers_pages_reveal_speculative_decoding(page, text, is_speculating):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == f"/{page}" else 404)
            self.end_headers()
            self.wfile.write(text.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        found = evidence(System(_target_="", url=f"http://127.0.0.1:{server.server_port}/v1"))
        server.shutdown()
    assert found == (f"its page /{page} says so" if is_speculating else None)


def test_speculative_decoding_is_named_where_the_rules_forbid_it(tmp_path):
    words = ("preset=llama2-70b", "scenario=offline", "duration_s=0.2", "compliance=off")
    result = infer(tmp_path, *served("--speculative-config {}"), *words, "traffic.samples=8")
    assert "system.serve has --speculative-config" in message_of(result, "speculative_decoding")
    assert "gave only its SLO" in message_of(result, "open_division")
