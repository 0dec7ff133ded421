"""A server whose tiny model thinks and calls tools as Qwen does, and says what it is told to."""

from contextlib import contextmanager
from unittest.mock import patch

from tests.cli.serving import serving
from tests.hf.models import build
from tests.server.families import QWEN

CONTEXT = 2048


@contextmanager
def serving_qwen(folder, *flags):
    tokenizer = QWEN.tokenizer()
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 1}
    build("llama", **sizes, eos_token_id=tokenizer.eos_token_id).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with serving(folder, "--alias", "tiny", "--context", CONTEXT, "--kv", "fp16", *flags) as served:
        yield served


def saying(served, text):
    """Every answer is `text`: the generation config favours each of its beginnings."""
    encode = served.worker.tokenizer.encode
    cue, said = encode("<turn>assistant\n"), encode(f"{text}<end>")
    biases = [[cue + said[: i + 1], 100.0] for i in range(len(said))]
    return patch.object(served.model.generation_config, "sequence_bias", biases)


@contextmanager
def orders_of(served):
    """Collects the orders that the server makes."""
    orders, make = [], served.server.orders.make

    def record(*args):
        orders.append(make(*args))
        return orders[-1]

    with patch.object(served.server.orders, "make", record):
        yield orders
