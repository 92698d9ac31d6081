from peft import LoraConfig, get_peft_model

from benchmarks.jobs.common import gpt2, train

train(
    get_peft_model(gpt2(), LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True))
)
