import json
import runpy

import pytest

from tests.helpers import ROOT

TASKS = {
    "scoring": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{text}}",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "answering": {
        "output_type": "generate_until",
        "doc_to_text": "{{text}}",
        "doc_to_target": "Line",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 4},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def test_the_example_selects_in_a_task_of_the_harness(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    pytest.importorskip("lm_eval")
    from tests.hf.models import build
    from tests.hf.tokenizer import byte_tokenizer

    model, data = tmp_path / "model", tmp_path / "data.jsonl"
    build("llama", vocab_size=257, initializer_range=0.25).save_pretrained(model)
    tokenizer = byte_tokenizer()
    tokenizer.eos_token = tokenizer.pad_token
    tokenizer.save_pretrained(model)
    data.write_text(json.dumps({"text": "".join(f"Line {n * n}.\n" for n in range(100))}))
    source = {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "cache")}
    for name, task in TASKS.items():
        local = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": source,
            "test_split": "test",
        }
        (tmp_path / f"{name}.yaml").write_text(json.dumps(local | task))
    main = runpy.run_path(str(ROOT / "examples" / "harness.py"))["main"]

    def change(*arguments):
        results = main([*arguments, "--model", str(model), "--include-path", str(tmp_path)])
        dense, streamed = (side["scoring"]["bits_per_byte,none"] for side in results.values())
        return abs(streamed - dense), capsys.readouterr().out

    small, printed = change("scoring", "answering", "--budget", "256")
    assert "exact_match" in printed and "Nothing was left out" not in printed
    whole, printed = change("scoring", "--budget", "4096")
    assert "Nothing was left out" in printed and small > 10 * whole
