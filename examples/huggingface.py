from transformers import AutoModelForCausalLM, AutoTokenizer

from kvstream_torch import enable

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
switch = enable(model)
for ending in ("are", "of light are"):  # the second prompt resumes from the first
    inputs = tokenizer(f"The three primary colours {ending}", return_tensors="pt")
    print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0]))
print(switch.stats())
