"""One rank of the demo. On a cluster, start it with `braidflow run ... -m braidflow.demo`."""

import sys

from braidflow.demo.options import parse_options
from braidflow.demo.training import run
from braidflow.errors import CheckpointError, LaunchError, MissingExtraError

if __name__ == "__main__":
    try:
        run(parse_options(sys.argv[1:]))
    except (CheckpointError, LaunchError, MissingExtraError) as error:
        sys.exit(f"braidflow: {error}")  # The launcher shows this once, not once for each rank.
