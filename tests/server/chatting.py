"""The server's chats without a model: its answers are given in advance."""

import json
from collections import defaultdict
from types import SimpleNamespace

from transformers import GenerationConfig

from kvstream_torch._server.orders import Orders
from kvstream_torch._server.protocol import ChatRequest
from kvstream_torch._text.answer import Answer

USER = {"role": "user", "content": "Hi"}


def tool(name, parameters=None, /, strict=False, **properties):
    parameters = parameters or {"type": "object", "properties": properties}
    function = {"name": name, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


class Chat:
    def __init__(self, tokenizer, context=2**16):
        model = SimpleNamespace(
            generation_config=GenerationConfig(),
            get_input_embeddings=lambda: SimpleNamespace(num_embeddings=len(tokenizer)),
        )
        self.tokenizer, self.orders = tokenizer, Orders(model, tokenizer, "tiny", context)

    def order(self, messages=(USER,), **fields):
        body = json.dumps({"messages": list(messages), **fields})
        return self.orders.make(ChatRequest.parse(body.encode()))

    def prompt(self, *args, **fields):
        return self.tokenizer.decode(self.order(*args, **fields).prompts[0].tokens)

    def read(self, answer, is_whole=True, **fields):
        """The fields of the reply, if the model gives `answer`: a text, or tokens."""
        order, found = self.order(**fields), defaultdict(list)
        reader = order.reader(lambda field, value: found[field].append(value))
        text = Answer(self.tokenizer, reader.add, order.ends, marks=order.marks)
        any(map(text.add, self.tokenizer.encode(answer) if isinstance(answer, str) else answer))
        text.end()
        reader.end(is_whole)
        functions = [call["function"] for call in found.pop("tool_calls", ())]
        calls = [(each["name"], json.loads(each["arguments"])) for each in functions]
        return {k: "".join(v) for k, v in found.items()} | ({"calls": calls} if calls else {})

    def allows(self, answer, **fields):
        order = self.order(**fields)
        for token in self.tokenizer.encode(f"{answer}<end>"):
            if not order.matcher.ahead([])[0][token]:
                return False
            if token in order.ends.tokens:
                return True
            order.matcher.accept(token)

    def ramble(self, rng, **fields):
        """Any answer that the grammar allows. It leans to what ends a string."""
        order, tokens = self.order(**fields), []
        closing = self.tokenizer.encode('"}]')
        while not (order.matcher.finished or set(tokens[-1:]) & order.ends.tokens):
            allowed = order.matcher.ahead([])[0].nonzero()[:, 0].tolist()
            ending = [token for token in allowed if token in closing or token > 256]
            tokens.append(rng.choice(ending if ending and rng.random() < 0.3 else allowed))
            order.matcher.accept(tokens[-1])
        return tokens
