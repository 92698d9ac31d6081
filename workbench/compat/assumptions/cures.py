"""What the trials of cures assume about Dynamo's settings, and about the marks on a tensor's sizes."""

from __future__ import annotations

import torch

from workbench.compat.assumptions.registry import assumption, expect, expect_attributes, expect_equal, find
from workbench.compat.dynamo.cure_settings import AS_DYNAMIC, NAMES

_FEATURE = "the trials of cures"


@assumption(_FEATURE)
def dynamo_has_the_settings_of_the_cures() -> None:
    expect_attributes(find("torch._dynamo.config"), *NAMES)


@assumption(_FEATURE)
def dynamic_is_a_patch_of_two_settings() -> None:
    config = find("torch._dynamo.config")
    with config.patch(automatic_dynamic_shapes=True):
        undo = find("torch._dynamo.eval_frame.make_set_enable_dynamic")(True)()
        inside = {name: getattr(config, name) for name in AS_DYNAMIC}
        undo()
    expect_equal("the settings under dynamic=True", inside, AS_DYNAMIC)


@assumption(_FEATURE)
def a_mark_is_an_attribute_of_the_tensor() -> None:
    find("torch._dynamo.mark_dynamic")(tensor := torch.ones(2), 0)
    expect(any(name.startswith("_dynamo_") for name in vars(tensor)), "mark_dynamic set no such attribute")
