import tempfile

from transformers import Trainer, TrainingArguments

from benchmarks.jobs.common import BATCH, IS_COMPILED, examples, gpt2

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH,
        num_train_epochs=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        torch_compile=IS_COMPILED,
    )
    Trainer(gpt2(), arguments, train_dataset=examples()).train()
