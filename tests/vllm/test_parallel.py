"""Two ranks equal one."""

import json

import pytest

from .engines import BLOCK, SPARSE, answers, engine, generate, greedy, text

DOCUMENT = text(4 * BLOCK + 30)
OPTIONS = SPARSE | {"format": "fp16"}


def run(llm):
    first = generate(llm, [DOCUMENT], greedy(4))
    later = generate(llm, [DOCUMENT + text(9), text(40, seed=1)], greedy(4))
    assert later[0].num_cached_tokens == 4 * BLOCK
    return answers(first + later)


@pytest.fixture(scope="module")
def one_rank():
    with engine(ours=OPTIONS) as llm:
        return run(llm), llm.collective_rpc("kvstream_stats")[0]


@pytest.mark.parametrize(
    ("kind", "pools"),
    [("tensor", [{(0, 0), (1, 0)}] * 2), ("pipeline", [{(0, 0), (0, 1)}, {(1, 0), (1, 1)}])],
    ids=["tensor", "pipeline"],
)
def test_two_ranks_equal_one(kind, pools, one_rank, tmp_path):
    expected, alone = one_rank
    ours = OPTIONS | {"dump_kv_select": tmp_path / "{rank}.bin"}
    with engine(ours=ours, **{f"{kind}_parallel_size": 2}) as llm:
        found, ranks = run(llm), llm.collective_rpc("kvstream_stats")
    for answer, wanted in zip(found, expected, strict=True):
        assert answer == [(token, pytest.approx(logprob, abs=1e-3)) for token, logprob in wanted]
    assert [2 * rank["host_limit"] for rank in ranks] == [alone["host_limit"]] * 2
    assert sum(rank["lookups"] for rank in ranks) == alone["lookups"]
    sidecars = [json.loads((tmp_path / f"{rank}.bin.json").read_text()) for rank in range(2)]
    assert [{(p["layer"], p["head"]) for p in sidecar["pools"]} for sidecar in sidecars] == pools
