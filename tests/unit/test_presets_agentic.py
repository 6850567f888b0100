"""The agentic presets' reader, salts and inline accuracy."""

import json

import pytest
from support.conversations import BASH, call, coding, numbered, written

from trainbench.config.compose import compose_inference
from trainbench.core.errors import BadInput
from trainbench.inference.conversation import call_text, for_chat_template
from trainbench.inference.dataset import samples_of
from trainbench.inference.datasets.agentic import Conversations, TinyConversations, programs_of
from trainbench.inference.loadgen.protocol import LoadTest
from trainbench.inference.progress import seconds_left


def says(*commands, name="bash"):
    return "".join(call_text(name, json.dumps({"command": command})) for command in commands)


def scores(dataset, *texts_by_sample):
    samples = dataset.samples()
    plays = ([[{"text": t, "tokens": len(t.split())} for t in texts]] for texts in texts_by_sample)
    return dataset.score(samples, list(map(dataset.condensed, samples, plays)))


def workflow(*codes):
    pairs = ([{"role": "user", "content": "Hi"}, {"role": "assistant"} | more] for more in codes)
    return numbered("sim_7", [row for pair in pairs for row in pair])


def test_a_turn_has_the_recorded_history_its_tools_and_its_delay(tmp_path):
    rows = coding("a", "ls", "cat x", delay_s=1.5)
    rows[0]["max_new_tokens"] = 99
    written(tmp_path, [{"_type": "dataset_metadata"}, *rows])
    (sample,) = Conversations(tmp_path, request={"seed": 1}).samples()
    (no_delay, first), (delay_s, second) = sample.input.requests("1", 8)
    assert (no_delay, delay_s, second.output_tokens) == (0, 1.5, 99)
    assert second.request == {"tools": [BASH], "seed": 1}
    assert second.input[:2] == first.input
    assert second.input[1:] == [
        {"role": "user", "content": "Fix it."},
        {
            "role": "assistant",
            "content": None,
            "reasoning_content": "Hm.",
            "tool_calls": [call("ls")],
        },
        {"role": "tool", "tool_call_id": "c", "content": "ran ls"},
    ]
    assert Conversations(tmp_path, delays=False).samples()[0].input.turns[1].delay_s == 0


def test_salts_share_the_system_prompt_only_within_a_pass(tmp_path):
    a, b = Conversations(written(tmp_path, coding("a", "ls") + coding("b", "ls"))).samples()

    def system(sample, repeat):
        return next(sample.input.requests(repeat, 8))[1].input[0]["content"].split("\n\n")

    assert system(a, "1") == ["[salt: 4461]", "Use the shell.", "[salt: 1e1b]"]
    assert system(b, "1")[:2] == system(a, "1")[:2]
    assert system(b, "1")[2] != system(a, "1")[2]
    assert system(a, "2")[0] != system(a, "1")[0]


def test_a_file_with_a_bom_and_crlf_reads_the_same(tmp_path):
    path = written(tmp_path, coding("a", "ls", "pwd"))
    plain = Conversations(path).samples()
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert Conversations(path).samples() == plain


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows[0].pop("role"), "Line 1 .* needs conversation_id, turn and role"),
        (lambda rows: rows.pop(1), "conversation a: its turns must be numbered"),
        (lambda rows: rows.insert(2, coding("b", "ls")[0]), "not next to each other"),
        (lambda rows: rows[1].update(role="user"), "role of turn 2 must be assistant"),
        (lambda rows: rows[1].pop("tool_calls"), "turn 3 needs tool_results, and the one before"),
        (lambda rows: rows[2].update(tool_results=[{}]), "needs tool_call_id and content"),
        (lambda rows: rows[2].update(delay_seconds=-1), "turn 3 has delay_seconds -1"),
        (lambda rows: rows.__setitem__(slice(None), coding("a", "cd x")), "No turn has a bash"),
    ],
)
def test_a_wrong_file_is_refused(tmp_path, change, message):
    change(rows := coding("a", "ls", "ls"))
    with pytest.raises(BadInput, match=message):
        samples_of(Conversations(written(tmp_path, rows)))


@pytest.mark.parametrize(
    ("command", "programs"),
    [
        ("CUDA_VISIBLE_DEVICES=0 /usr/bin/python3 -m pytest", ["python"]),
        ("cd src && sudo env A=1 python3.11 x.py || less log; . venv", ["python", "cat", "source"]),
        (
            'find . -name \'*.py; rm\' | xargs rg "a|ls \\" | cp"\nRG x',
            ["find", "xargs", "grep"],
        ),
        ("echo `ls` & ls", []),
    ],
)
def test_programs_are_found_as_the_reference_finds_them(command, programs):
    assert programs_of([{"name": "bash", "arguments": {"cmd": command}}]) == programs


def test_inline_accuracy_on_a_worked_example(tmp_path):
    rows = coding("a", "grep a | grep b | head", "cd src", "ls", "ls", "ls")
    rows += workflow(*[{"intent_codes": ["i001", "I002"]}] * 4, {"content": "Bye"})
    of_coding = [
        says("rg a", "head x | wc"),  # 2 in common, of grep, grep, head and wc
        says("ls"),  # the recorded turn has no known program, so it is not scored
        f"<think>{says('ls')}</think> No.",  # only thought of
        says("ls", name="python") + '<tool_call>{"name": "bash", "arguments": {"comm',
        "Look. " + says("ls -l"),
    ]
    of_workflow = [
        "I003 or Intent: i002, but not intent: I003",
        "<think>I003, no, I001</think> I003",  # the reasoning's last code comes first
        "<think>I001</think> intent: I003",
        says("intent: I001"),
        "",
    ]
    found = scores(Conversations(written(tmp_path, rows)), of_coding, of_workflow)
    lengths = [len(text.split()) for text in of_coding + of_workflow[:-1]]
    assert found == pytest.approx(
        {
            "coding": 100 * (0.5 + 0 + 0 + 1) / 4,
            "workflow": 100 * (1 + 1 + 0 + 0) / 4,
            "inline_accuracy": 100 * 3.5 / 8,
            "tokens_per_turn": sum(lengths) / 9,  # an empty answer is left out
        }
    )


def test_the_time_left_of_an_accuracy_run_counts_the_data_sets_requests():
    config = compose_inference(["preset=agentic-tiny"])
    parts = {"system": config.system, "traffic": config.traffic, "dataset": config.dataset}
    assert seconds_left(LoadTest(kind="accuracy", min_queries=18, **parts), 12, 40) == 20


def test_a_template_gets_calls_in_the_form_that_it_knows():
    _, (_, turn), _ = TinyConversations().samples()[0].input.requests("1", 8)
    tools = turn.request["tools"]
    with_tools = for_chat_template(turn.input, tools, "{{ message.tool_calls }}")
    assert with_tools[2]["tool_calls"][0]["function"]["arguments"] == {"command": "ls src"}
    system, _, answer, result = for_chat_template(turn.input, tools, "{{ message.content }}")
    assert system["content"].startswith('Tools:\n{"name": "bash"')
    assert answer == {"role": "assistant", "content": says("ls src")}
    assert (result["role"], "cat setup.py" in result["content"]) == ("user", True)
