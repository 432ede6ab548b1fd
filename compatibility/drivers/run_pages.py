"""Run tutorial pages one after another: `python run_pages.py PLAN`. Each rank has its own folder.

The plan is JSON, with a list of `[label, code, error]` for each page. `error` is null, or the name
of the exception that the code must raise. In a page's code, `printed()` is the last step's output.
"""

import contextlib
import io
import json
import os
import random
import sys
import traceback
from pathlib import Path

import oneflow as flow


def run(steps):
    """Return the cause of the page's failure, or None."""
    outputs = []
    names = {"__name__": "__main__", "flow": flow, "nn": flow.nn, "printed": lambda: outputs[-1]}
    random.seed(0)
    flow.manual_seed(flow.env.get_rank())
    for label, code, expected in steps:
        file = Path(f"{label}.py").absolute()
        file.write_text(code)
        try:
            with contextlib.redirect_stdout(io.StringIO()) as output:
                exec(compile(code, file, "exec"), names)
        except Exception as error:
            if expected not in (kind.__name__ for kind in type(error).__mro__):
                traceback.print_exc()
                return f"{label}: {type(error).__name__}: {str(error)[:300]}"
        else:
            if expected:
                return f"{label} did not raise {expected}"
        finally:
            print(output.getvalue()[:3000], end="", flush=True)
        outputs.append(output.getvalue())
    return None


if __name__ == "__main__":
    plan = Path(sys.argv[1])
    for page, steps in json.loads(plan.read_text()).items():
        folder = plan.parent / page / str(flow.env.get_rank())
        folder.mkdir(parents=True)
        os.chdir(folder)
        print(f"== {page}", flush=True)
        (folder / "failure.json").write_text(json.dumps(run(steps)))
