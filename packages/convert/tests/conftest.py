"""Writes checkpoints without torch, including those that torch would never write."""

import io
import pickle
import sys
import types
import zipfile
from collections import OrderedDict
from unittest import mock

import numpy as np
import pytest
from safetensors import deserialize

from tensoracle.convert import CheckpointError, pth_to_safetensors

STORAGES = {"f4": "Float", "f8": "Double", "f2": "Half", "i8": "Long", "u1": "Byte", "c8": "ComplexFloat"}


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


class Storage:
    def __init__(self, array):
        self.array = array


class Forge:
    def __init__(self, folder):
        self.path, self.output = folder / "in.pt", folder / "out.safetensors"
        self.modules = {}

    def named(self, dotted):
        """A class that pickles as `dotted`."""
        module_name, _, name = dotted.rpartition(".")
        module = self.modules.setdefault(module_name, types.ModuleType(module_name))
        return vars(module).setdefault(name, type(name, (), {"__module__": module_name}))

    def call(self, dotted, *arguments):
        return Call(self.named(dotted), *arguments)

    def storage(self, array):
        return Storage(array)

    def view(self, storage, offset, shape, strides, *flags):
        return self.call(
            "torch._utils._rebuild_tensor_v2", storage, offset, shape, strides, False, OrderedDict(), *flags
        )

    def tensor(self, array=(1.0, 2.0), *flags):
        array = np.asarray(array)
        return self.view(
            Storage(array), 0, array.shape, tuple(s // array.itemsize for s in array.strides), *flags
        )

    def save(
        self, content, *, protocol=2, legacy=False, compression=0, zip64=False, order="little", path=None
    ):
        keys, stream, path = {}, io.BytesIO(), path or self.path

        def identify(value):
            if not isinstance(value, Storage):
                return None
            kind = self.named(f"torch.{STORAGES[value.array.dtype.str[1:]]}Storage")
            key = keys.setdefault(value, str(len(keys)))
            return ("storage", kind, key, "cuda:0", value.array.size, *([None] if legacy else []))

        class Pickler(pickle.Pickler):
            def persistent_id(self, value):
                found = identify(value)
                return str(found) if found and protocol == 0 else found

        self.named("torch.Tensor")
        if isinstance(content, bytes):
            stream.write(content)
        else:
            with mock.patch.dict(sys.modules, self.modules):
                Pickler(stream, protocol).dump(content)
        data = {key: s.array.astype(s.array.dtype.newbyteorder(order)) for s, key in keys.items()}
        if legacy:
            head = b"".join(pickle.dumps(part, protocol) for part in (0x1950A86A20F9469CFC6C, 1001, {}))
            tail = b"".join(array.size.to_bytes(8, "little") + array.tobytes() for array in data.values())
            path.write_bytes(head + stream.getvalue() + pickle.dumps(list(data), protocol) + tail)
            return path
        records = {"data.pkl": stream.getvalue(), "byteorder": order.encode()}
        records |= {f"data/{key}": array.tobytes() for key, array in data.items()}
        with (
            mock.patch.object(zipfile, "ZIP64_LIMIT", 0 if zip64 else zipfile.ZIP64_LIMIT),
            zipfile.ZipFile(path, "w", compression, compresslevel=1) as archive,
        ):
            for name, record in records.items():
                archive.writestr(f"model/{name}", record)
        return path

    def convert(self, content, **options):
        return pth_to_safetensors(self.save(content), self.output, **options)

    def refusal(self, source, **options):
        """The error for a source. It also checks that the folder was left as it was."""
        before = set(self.output.parent.iterdir())
        with pytest.raises(CheckpointError) as caught:
            pth_to_safetensors(source, self.output, **options)
        assert set(self.output.parent.iterdir()) == before
        return caught.value

    def read(self, path=None):
        """A file's tensors, as the safetensors library sees them."""
        tensors = deserialize((path or self.output).read_bytes())
        return {name: (tensor["dtype"], tensor["shape"], bytes(tensor["data"])) for name, tensor in tensors}


@pytest.fixture
def forge(tmp_path):
    return Forge(tmp_path)
