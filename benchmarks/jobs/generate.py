import torch

from benchmarks.jobs.common import IS_COMPILED, STEPS, VOCABULARY, gpt2

model = gpt2().eval()
if IS_COMPILED:
    model.compile()
prompts = torch.randint(VOCABULARY, (96, 8))
model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=STEPS, pad_token_id=0)
