"""Protobuf's own compiler, for messages that are made apart from the worker's reading of schemas."""

import subprocess
import sys

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass


def compile_protos(folder, files):
    """Writes `folder/set.desc` for the last of the files. Returns what gives a type's class."""
    for name, text in files.items():
        (folder / name).write_text(text)
    flags = ["-I.", "--include_imports", "--descriptor_set_out=set.desc", list(files)[-1]]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *flags], cwd=folder, check=True)
    pool = DescriptorPool()
    for file in FileDescriptorSet.FromString((folder / "set.desc").read_bytes()).file:
        pool.Add(file)
    return lambda name: GetMessageClass(pool.FindMessageTypeByName(name))
