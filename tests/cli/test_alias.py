"""The `oneflow` name. Importing it changes the process, so each test starts its own."""


def test_the_alias_gives_braidflows_own_modules(shell):
    shell.write(
        "check.py",
        """
        import importlib, sys
        import pytest
        import braidflow
        import oneflow as flow
        import oneflow.nn.functional as F
        import oneflow.distributed.launch
        from oneflow import *
        from oneflow.optim.lr_scheduler import StepLR
        from oneflow.utils import data

        assert F is braidflow.nn.functional and data is braidflow.utils.data
        assert nn.Linear is braidflow.nn.Linear
        assert StepLR is braidflow.optim.lr_scheduler.StepLR
        assert F.__name__ == F.__spec__.name == "braidflow.nn.functional"
        assert importlib.import_module("oneflow.nn.optimizer") is braidflow.optim
        assert flow.__version__ == "0.9.0" != braidflow.__version__
        assert "tensor" in dir(flow)
        for name in ("oneflow.absent", "oneflow.nn.absent", "oneflow.tensor"):
            with pytest.raises(ModuleNotFoundError, match=f"'{name}': braidflow does not provide"):
                importlib.import_module(name)
        with pytest.raises(ImportError, match="absent"):
            from oneflow import absent
        assert flow.tensor([1, 2]).tolist() == [1, 2]
        print([m for m in list(sys.modules) if m.startswith("oneflow.")
               and sys.modules[m].__name__.startswith("oneflow")])
        """,
    )
    result = shell.run("check.py")
    assert (result.stderr, result.stdout) == ("", "['oneflow.nn']\n")  # It has another Graph.


def test_the_alias_holds_in_spawned_workers(shell):
    shell.write(
        "load.py",
        """
        import oneflow as flow
        from oneflow.utils import data

        class Names(data.Dataset):
            def __len__(self):
                return 1

            def __getitem__(self, index):
                return f"{flow.__version__} {flow.int64}"

        if __name__ == "__main__":
            for start in ("fork", "spawn"):
                print(*data.DataLoader(Names(), num_workers=1, multiprocessing_context=start))
        """,
    )
    result = shell.run("load.py")
    assert result.stdout == "['0.9.0 oneflow.int64']\n" * 2, result.stderr


def test_only_code_that_imported_oneflow_gets_its_spelling(shell):
    show = """
        import torch
        def show():
            x = torch.ones(2, 3)
            print(x.dtype, f"{x.shape}", str(x.device), [x.device], torch.device("meta"))
        """
    imports = {
        "by_name": "import oneflow",
        "by_module": "from oneflow import optim",
        "by_view": "from oneflow import nn",
        "by_class": "from oneflow.optim import SGD",
        "library": "",
        "native": "import braidflow; from braidflow import optim",
    }
    for name, line in imports.items():
        shell.write(f"{name}.py", f"        {line}{show}")
    shell.write(
        "check.py",
        """
        import pickle, pytest, torch
        types = (torch.dtype, torch.Size, torch.device)
        import native
        assert all(type(cls.__repr__).__name__ == "wrapper_descriptor" for cls in types)
        import by_name, by_module, by_view, by_class, library
        for module in (by_name, by_module, by_view, by_class, library, native):
            module.show()

        import oneflow
        from safetensors.torch import load, save
        own = oneflow.ones(2, dtype=torch.uint8)
        assert own.type() == oneflow.ones(1).type(own.type()).type() == "oneflow.ByteTensor"
        assert eval("own.type()", vars(library), locals()) == "torch.ByteTensor"
        x = torch.ones(2, dtype=torch.float64)
        assert repr(x) == "tensor([1., 1.], dtype=torch.float64)"
        assert x.equal(pickle.loads(pickle.dumps(x))) and x.equal(load(save({"x": x}))["x"])
        for cls in types:
            with pytest.raises(TypeError, match="immutable"):
                cls.extra = 1
        """,
    )
    result = shell.run("check.py")
    assert (result.returncode, result.stderr) == (0, "")
    oneflows = "oneflow.float32 oneflow.Size([2, 3]) cpu:0 [device(type='cpu', index=0)] meta"
    pytorchs = "torch.float32 torch.Size([2, 3]) cpu [device(type='cpu')] meta"
    assert result.stdout.splitlines() == [oneflows] * 4 + [pytorchs] * 2
