from transformers import AutoModelForCausalLM, AutoTokenizer

from kvstream_torch import StreamingCache

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
inputs = tokenizer("The three primary colours are", return_tensors="pt")
cache = StreamingCache(model, format="int8", resident=32768, evict="lrfu")
output = model.generate(**inputs, past_key_values=cache, max_new_tokens=20)
print(tokenizer.decode(output[0]), cache.stats(), sep="\n")
