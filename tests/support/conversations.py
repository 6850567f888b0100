"""Small files in the format of MLPerf's agentic data set."""

import json

BASH = {"type": "function", "function": {"name": "bash", "parameters": {"type": "object"}}}


def call(command, name="bash"):
    function = {"name": name, "arguments": json.dumps({"command": command})}
    return {"id": "c", "type": "function", "function": function}


def coding(name, *commands, delay_s=0.0):
    """The rows of a conversation in which each turn runs one command."""
    rows = [{"role": "user", "system": "Use the shell.", "content": "Fix it.", "tools": [BASH]}]
    for command in commands:
        rows.append(
            {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call(command)]}
        )
        results = [{"tool_call_id": "c", "content": f"ran {command}"}]
        rows.append({"role": "tool", "tool_results": results, "delay_seconds": delay_s})
    return numbered(name, rows[:-1])


def numbered(name, rows):
    return [{"conversation_id": name, "turn": n} | row for n, row in enumerate(rows, start=1)]


def written(folder, rows):
    path = folder / "mlperf_agentic_inference_dataset.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
