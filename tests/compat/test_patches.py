import contextlib
import itertools
import queue
import sys
import threading
import types

import pytest
import torch

import workbench as wb
from workbench.compat import patches

QUICK = {"backends": ("eager",), "trace": False, "memory": False}


@pytest.fixture
def library(monkeypatch):
    """A module to patch in place of torch."""

    class Cache:
        @classmethod
        def load(cls, key):
            return cls.__name__, key

    module = types.ModuleType("patched_library")
    vars(module).update(text="torch", other="other", Cache=Cache)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(patches, "TARGETS", [])
    return module


def target(path, **options):
    return patches.Target("patched_library", path, "a feature", **options)


def suffixed(patched, suffix):
    return patches.wrapped(patched, lambda text: f"{text} {suffix}")


def test_patches_of_one_target_stack_up(library):
    text = target("text")
    with suffixed(text, "a"):
        with suffixed(text, "b"):
            assert (library.text, patches.original(text)) == ("torch a b", "torch")
            assert patches.active() == [text, text]
        assert library.text == "torch a"
    assert (library.text, patches.original(text), patches.active()) == ("torch", "torch", [])


@pytest.mark.parametrize("order", list(itertools.permutations("abc")), ids="".join)
def test_patches_may_end_in_any_order(library, order):
    text = target("text")
    in_force = {suffix: suffixed(text, suffix) for suffix in "abc"}
    for patch in in_force.values():
        patch.__enter__()
    for suffix in order:
        in_force.pop(suffix).__exit__(None, None, None)
        assert (library.text, patches.original(text)) == (" ".join(["torch", *in_force]), "torch")
    assert patches.active() == []


def test_value_that_torch_assigned_under_a_patch_survives_an_inner_patch(library):
    """Dynamo creates its shape history like this, while a route has replaced it with None."""
    text = target("text")
    with patches.replaced(text, None):
        library.text = "history"
        with patches.replaced(text, None):
            library.text = "inner history"
        assert library.text == "history"
    assert library.text == "torch"


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_exception_inside_ends_the_patch(library, error):
    with pytest.raises(error), patches.replaced(target("text"), "patched"):
        raise error
    assert (library.text, patches.active()) == ("torch", [])


def test_wrapper_that_raises_leaves_nothing_patched(library):
    with pytest.raises(ZeroDivisionError), patches.wrapped(target("text"), lambda _: 1 / 0):
        pass
    assert (library.text, patches.active()) == ("torch", [])


def test_class_method_is_restored_as_its_descriptor(library):
    descriptor, load, keys = vars(library.Cache)["load"], target("Cache.load"), []
    with patches.observed(load, keys.append), patches.observed(load, keys.append):
        assert (library.Cache.load(1), library.Cache().load(2)) == (("Cache", 1), ("Cache", 2))
    assert keys == [1, 1, 2, 2]
    assert vars(library.Cache)["load"] is descriptor
    assert type("Subclass", (library.Cache,), {}).load(3) == ("Subclass", 3)


def test_missing_target_raises_unless_it_is_optional(library):
    with patches.replaced(target("absent", is_optional=True), 1):
        assert not hasattr(library, "absent")
    with pytest.raises(AttributeError, match="absent"), patches.replaced(target("absent"), 1):
        pass
    assert patches.active() == []


def test_scope_undoes_patches_that_were_never_left_in_reverse_order(library):
    text, assigned = target("text"), []

    class Recording(types.ModuleType):
        def __setattr__(self, name, value):
            assigned.append(value)
            super().__setattr__(name, value)

    library.__class__ = Recording
    never_left = [suffixed(text, "a"), suffixed(target("other"), "b"), suffixed(text, "c")]
    with suffixed(text, "earlier"):
        with pytest.raises(KeyboardInterrupt), patches.scope():
            for patch in never_left:
                patch.__enter__()
            assigned.clear()
            raise KeyboardInterrupt
        assert assigned == ["torch earlier a", "other", "torch earlier"]
        never_left[0].__exit__(None, None, None)  # Leaving it late changes nothing.
        assert (library.text, patches.active()) == ("torch earlier", [text])


def test_scope_goes_on_if_undoing_one_patch_is_interrupted(library):
    class Interrupting(types.ModuleType):
        def __setattr__(self, name, value):
            super().__setattr__(name, value)
            if value == "other":
                self.__class__ = types.ModuleType
                raise KeyboardInterrupt

    never_left = [suffixed(target("text"), "a"), suffixed(target("other"), "b")]
    with pytest.raises(KeyboardInterrupt), patches.scope():
        for patch in never_left:
            patch.__enter__()
        library.__class__ = Interrupting
    assert (library.text, library.other) == ("torch", "other")
    never_left[1].__exit__(None, None, None)
    assert patches.active() == []


def test_scope_leaves_the_patches_of_another_thread(library):
    patch = suffixed(target("text"), "theirs")
    with patches.scope():
        thread = threading.Thread(target=patch.__enter__)
        thread.start()
        thread.join()
    assert library.text == "torch theirs"
    patch.__exit__(None, None, None)


@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("entry_point", ["profile", "capture"])
def test_nothing_stays_patched_after_a_run(entry_point, error):
    def stored():
        return {str(target): vars(target.owner).get(target.name) for target in patches.TARGETS}

    model, patched = torch.nn.Linear(2, 2), queue.SimpleQueue()  # A list would be put back.

    @torch.compiler.disable
    def end():
        patched.put(len(patches.active()))
        if error and patches.FRAME_CALLBACK in patches.active():
            raise error

    def step(x):
        model(x).sum().backward()
        end()

    before = stored()
    with pytest.raises((error, wb.WorkbenchError)) if error else contextlib.nullcontext():
        if entry_point == "profile":
            wb.profile(step, (torch.ones(2),), **QUICK)
        else:
            with wb.capture(**QUICK):
                step(torch.ones(2))
    assert any(patched.get() for _ in range(patched.qsize())) and patches.active() == []
    after = stored()
    # Dynamo creates its shape history at the first compile.
    assert {name for name in before if after[name] is not before[name]} <= {str(patches.SHAPE_HISTORY)}


def test_a_patch_that_is_switched_off_stays_off_under_a_newer_one():
    target, plain = patches.SCALER_STEP, torch.amp.GradScaler.step
    with patches.switchable(target, lambda step: ["old", step]) as switch:
        with patches.wrapped(target, lambda step: ["new", step]):
            switch(False)
            assert torch.amp.GradScaler.step == ["new", plain]
        assert torch.amp.GradScaler.step is plain
        switch(True)
        assert torch.amp.GradScaler.step == ["old", plain]
    switch(True)
    assert torch.amp.GradScaler.step is plain
