"""Compile the .proto files into the descriptors that `braidflow._oneflow.proto.messages` loads.

Run it after changing one. An argument names another file to write.
"""

import sys
from pathlib import Path

from grpc_tools import protoc

PROTOS = Path(__file__).parents[1] / "src" / "braidflow" / "_oneflow" / "proto" / "protos"

if __name__ == "__main__":
    target = sys.argv[1] if len(sys.argv) > 1 else PROTOS / "descriptors.binpb"
    options = [f"--proto_path={PROTOS}", f"--descriptor_set_out={target}", "--include_imports"]
    sys.exit(protoc.main(["protoc", *options, *sorted(p.name for p in PROTOS.glob("*.proto"))]))
