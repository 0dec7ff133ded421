"""For each family: its markers, a short template that writes calls its way, and what it answers."""

from typing import NamedTuple

from tests.hf.tokenizer import byte_tokenizer

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer"},
        "spot": {"anyOf": [{"$ref": "#/$defs/Spot"}, {"type": "null"}]},
        "unit": {"enum": ["C", "F"]},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {
        "Spot": {
            "type": "object",
            "properties": {"tags": {"type": "array", "items": {"type": "string"}}},
            "required": ["tags"],
        }
    },
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER, "strict": True}},
    {"type": "function", "function": {"name": "now"}},
]
ARGUMENTS = {"city": "12", "days": 3, "spot": {"tags": ['a "b",c:']}, "unit": "C"}
_JSON = '{"city": "12", "days": 3, "spot": {"tags": ["a \\"b\\",c:"]}, "unit": "C"}'
_FIRST = '{"name": "weather", "arguments": ' + _JSON + "}"
_SECOND = '{"name": "now", "arguments": {}}'


class Family(NamedTuple):
    convention: str
    markers: list[str]
    call: str  # Jinja for `call`, in a loop
    first: str  # as the model calls weather with ARGUMENTS
    second: str | None  # and goes on to call now
    last: str = ""  # what follows the calls

    def tokenizer(self, opening=""):
        """`opening` is what the template writes at the start of an answer."""
        template = (
            "{{ tools | tojson if tools }}{{ reasoning_effort }}{% for m in messages %}"
            "<turn>{{ m.role }} {{ m.tool_call_id }}\n{{ m.reasoning_content }}{{ m.content }}"
            "{% for call in m.tool_calls or [] %}{% set f = call.function %}"
            + self.call
            + "{% endfor %}<end>{% endfor %}{% if add_generation_prompt %}<turn>assistant\n"
            + opening
            + "{% endif %}{# "
            + " ".join(self.markers)
            + " #}"
        )
        tokenizer = byte_tokenizer(template)
        tokenizer.add_special_tokens({"eos_token": "<end>"})
        tokenizer.add_tokens(["<turn>", *self.markers])
        return tokenizer


QWEN = Family(
    "Qwen JSON and Granite 4",
    ["<tool_call>", "</tool_call>", "<think>", "</think>"],
    "<tool_call>\n{{ f | tojson }}\n</tool_call>",
    f"<tool_call>\n{_FIRST}\n</tool_call>",
    f"\n<tool_call>\n{_SECOND}\n</tool_call>",
)
XML = Family(
    "Qwen XML",
    QWEN.markers,
    "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments | items %}"
    "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    "<tool_call>\n<function=weather>\n<parameter=city>\n12\n</parameter>\n"
    "<parameter=days>\n3\n</parameter>\n"
    '<parameter=spot>\n{"tags": ["a \\"b\\",c:"]}\n</parameter>\n'
    "<parameter=unit>\nC\n</parameter>\n</function>\n</tool_call>",
    "\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
)
MISTRAL = Family(
    "Mistral",
    ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"],
    "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}",
    f"[TOOL_CALLS]weather[ARGS]{_JSON}",
    "[TOOL_CALLS]now[CALL_ID]abcDEF123[ARGS]{}",
)
GEMMA = Family(
    "Gemma 4",
    ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_response>"],
    "<|tool_call>call:{{ f.name }}{{ f.arguments | tojson | replace('\"', '<|\"|>') }}<tool_call|>",
    '<|tool_call>call:weather{city:~12~,days:3,spot:{tags:[~a "b",c:~]},unit:~C~}'.replace(
        "~", '<|"|>'
    )
    + "<tool_call|>",
    "<|tool_call>call:now{}<tool_call|>",
    "<|tool_response>",
)
GPT_OSS = Family(
    "gpt-oss",
    ["<|start|>", "<|end|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|call|>"],
    " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}",
    f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_JSON}",
    None,
    "<|call|>",
)
LLAMA = Family(
    "Llama 3",
    [],
    "{{ {'name': f.name, 'parameters': f.arguments} | tojson }}",
    _FIRST.replace("arguments", "parameters"),
    "; " + _SECOND.replace("arguments", "parameters"),
)
GRANITE_3 = Family(
    "Granite 3", ["<|tool_call|>"], "", f"<|tool_call|>[{_FIRST}", f", {_SECOND}", "]"
)
GLM = Family(
    "GLM",
    [*QWEN.markers, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<|observation|>"],
    "<tool_call>{{ f.name }}{% for k, v in f.arguments | items %}"
    "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>",
    "<tool_call>weather<arg_key>city</arg_key><arg_value>12</arg_value>"
    "<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n"
    '<arg_key>spot</arg_key><arg_value>{"tags": ["a \\"b\\",c:"]}</arg_value>'
    "<arg_key>unit</arg_key><arg_value>C</arg_value></tool_call>",
    "<tool_call>now\n</tool_call>",
    "<|observation|>",
)
LFM2 = Family(
    "LFM2",
    ["<|tool_call_start|>", "<|tool_call_end|>"],
    "",
    """<|tool_call_start|>[weather(city='12', days=3, spot={"tags": ["a \\"b\\",c:"]}, unit="C")""",
    ", now()",
    "]<|tool_call_end|>",
)
FAMILIES = {
    "qwen": QWEN,
    "markers spelled out": QWEN._replace(markers=[]),
    "qwen xml": XML,
    "granite 3": GRANITE_3,
    "mistral list": Family(
        "Mistral list",
        ["[TOOL_CALLS]"],
        "[TOOL_CALLS] [{{ f | tojson }}]",
        f"[TOOL_CALLS] [{_FIRST}",
        ', {"name": "now", "arguments": {}, "id": "abcDEF123"}',
        "]",
    ),
    "mistral": MISTRAL,
    "gemma": GEMMA,
    "gpt-oss": GPT_OSS,
    "llama": LLAMA,
    "glm": GLM,
    "lfm2": LFM2,
}
