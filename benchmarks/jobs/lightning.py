import pytorch_lightning
import torch

from benchmarks.jobs.common import BATCH, IS_COMPILED, examples, gpt2


class Task(pytorch_lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = torch.compile(gpt2()) if IS_COMPILED else gpt2()

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        self.log("loss", loss := self.model(**batch).loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


trainer = pytorch_lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, accelerator="cpu")
trainer.fit(Task(), torch.utils.data.DataLoader(examples(), BATCH))
