"""`kvstream generate --device cuda` on the simulated GPU, with a real model and a real text.

The text is from Python's reference, with a fact planted early in it. The command runs twice: once
through a captured graph, and once with a trace, which must replay to the live counters.
"""

import json
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

ROOT = Path(__file__).resolve().parents[2]
CODE, BUDGET = "7491", 384
FACT = f"The secret code of the harbor office is {CODE}."
QUESTION = "What is the secret code of the harbor office?"
GENERATE = f"""-m tests.simulated_gpu examples/generate.py --device cuda --kv-evict lrfu
--model HuggingFaceTB/SmolLM2-135M-Instruct --dtype bfloat16 --kv-budget {BUDGET}
--kv-resident {BUDGET} --max-new-tokens 16 --json"""


def run(*arguments):
    """Returns what the command printed as JSON, and the last line of its errors."""
    print("\n$ python", shlex.join(arguments), flush=True)
    pipes, line = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}, ""
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, text=True, **pipes) as process:
        for line in process.stderr:
            print(line, end="", file=sys.stderr, flush=True)
        printed = process.stdout.read()
    if process.returncode:
        sys.exit(process.returncode)
    return json.loads(printed), line


def show(holds, claim):
    print("ok  " if holds else "FAIL", claim, flush=True)
    return holds


def main():
    with tempfile.TemporaryDirectory() as folder:
        document, trace = f"{folder}/reference.txt", f"{folder}/trace.bin"
        parts = topics["pass"], FACT, topics["while"], topics["break"], topics["continue"]
        Path(document).write_text("\n\n".join(parts), encoding="utf-8")
        job = *GENERATE.split(), "--prompt-file", document, "--prompt", QUESTION
        plain, summary = run(*job)
        traced, _ = run(*job, "--dump-kv-select", trace)
        replayed, _ = run("-m", "kvstream_torch", "replay", trace, "--json")
    tokens, replays = plain["prompt_tokens"], int(re.search(r"(\d+) replays", summary)[1])
    live = traced["stats"]["lookups"], traced["stats"]["misses"]
    evicted = not any("everything fitted" in note for note in plain["notes"])
    print()
    checks = [
        show(tokens > BUDGET, f"the prompt has {tokens} tokens, and the budget is {BUDGET}"),
        show(CODE in plain["text"], f"the answer is {plain['text']!r}"),
        show(evicted, f"pages were evicted, with {plain['stats']['misses']:,} misses"),
        show(replays, f"{replays} steps were replays of a captured graph"),
        show(traced["text"] == plain["text"], "with a trace the answer is the same"),
        show(
            live == (replayed["lookups"], replayed["policies"]["lrfu"]["misses"]),
            "the trace replays to the live counters: {:,} lookups and {:,} misses".format(*live),
        ),
    ]
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
