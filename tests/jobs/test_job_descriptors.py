import subprocess
import sys
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorSet

from braidflow._oneflow.proto import messages


def test_the_committed_descriptors_match_the_proto_files(tmp_path):
    script = Path(__file__).parents[2] / "scripts" / "compile_protos.py"
    subprocess.run([sys.executable, script, tmp_path / "fresh"], check=True)
    committed = Path(messages.__file__).parent / "protos" / "descriptors.binpb"
    fresh = FileDescriptorSet.FromString((tmp_path / "fresh").read_bytes())
    assert FileDescriptorSet.FromString(committed.read_bytes()) == fresh, f"run {script.name}"
