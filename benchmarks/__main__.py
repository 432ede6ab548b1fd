"""The command line of the race."""

from __future__ import annotations

import argparse
import importlib.util
import os
import shutil
import sys
import time
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from benchmarks import loopback, report, results
from benchmarks.contestants import CONTESTANTS, EAGER, FUSED, FUSED_ATEN, JAX, ONEFLOW
from benchmarks.processes import backend_rates
from benchmarks.race import Race
from benchmarks.results import Result
from benchmarks.workloads import DEFAULT_WORKLOADS, SLOW_LINK, WORKLOADS, Workload

_README_CHART = Path(__file__).resolve().parent.parent / "docs" / "speed.svg"
_CACHES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "braidflow-benchmark")


def _parser() -> argparse.ArgumentParser:
    listing = [f"  {name:22}{each.about}" for name, each in CONTESTANTS.items()]
    parser = argparse.ArgumentParser(
        prog="scripts/benchmark",
        description="Race braidflow against its peers on whole training steps.\n"
        "Exits with 1 after a crash or a wrong loss; a missed target is only printed.",
        epilog="\n".join(["contestants:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    others = [name for name in WORKLOADS if name not in DEFAULT_WORKLOADS]
    extras = [name for name, each in CONTESTANTS.items() if not each.by_default]
    add = parser.add_argument
    add(
        "--workloads",
        "--works",
        nargs="+",
        choices=WORKLOADS,
        default=DEFAULT_WORKLOADS,
        metavar="WORKLOAD",
        help=f"default: {', '.join(DEFAULT_WORKLOADS)}; there are also {', '.join(others)}",
    )
    add(
        "--contestants",
        nargs="+",
        choices=CONTESTANTS,
        metavar="NAME",
        help=f"default: all but {', '.join(extras)}; "
        f"{FUSED_ATEN} only where PyTorch's matmuls are slow",
    )
    add("--all-contestants", action="store_true", help="all that are installed")
    add(
        "--leaders",
        action="store_true",
        help="only the fused tier and the peer that is fastest in the rounds that --json holds",
    )
    add("--rounds", type=int, default=3, help="fresh runs of each contestant (default: 3)")
    add("--steps", type=int, metavar="N", help="time at most N steps, except in a whole run")
    add(
        "--jax",
        metavar="PYTHON",
        help="an interpreter with JAX, which then joins (Linux; default: this one, if it has JAX)",
    )
    add(
        "--oneflow",
        metavar="PYTHON",
        help="an interpreter with OneFlow 0.9.0, which then joins, in a private network (Linux)",
    )
    add(
        "--caches",
        type=Path,
        default=_CACHES,
        metavar="FOLDER",
        help="for compiled kernels; a new one also shows cold first steps (default: %(default)s)",
    )
    add("--warm", action="store_true", help="skip the untimed runs that fill the caches")
    add("--fill", action="store_true", help="do only those runs, to race later with --warm")
    add(
        "--json",
        type=Path,
        metavar="FILE",
        help="the file to which the rounds are added (default: a new one, beside the caches)",
    )
    add(
        "--redraw",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="run nothing, and show these files' figures; later files replace earlier workloads",
    )
    add(
        "--chart",
        type=Path,
        metavar="FILE",
        help="the SVG to draw (default: docs/speed.svg, after a run of all default workloads)",
    )
    return parser


def _interpreters(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> dict[str, str]:
    """Those of the peers that are not PyTorch's, as far as they are installed."""
    found = {JAX: sys.executable} if importlib.util.find_spec("jax") else {}
    for name in (JAX, ONEFLOW):
        if given := getattr(arguments, name):
            if not (path := shutil.which(given)):
                parser.error(f"--{name}: {given} is not an executable")
            # Not `resolve`: following links would leave the interpreter's venv.
            found[name] = os.path.abspath(path)
    return found


def _contestants(
    parser: argparse.ArgumentParser, arguments: argparse.Namespace, installed: Collection[str]
) -> list[str]:
    if arguments.contestants and arguments.all_contestants:
        parser.error("give --contestants or --all-contestants, not both")
    absent = {JAX, ONEFLOW}.difference(installed)
    usual = {n for n, each in CONTESTANTS.items() if each.by_default or arguments.all_contestants}
    names = set(arguments.contestants or (usual - absent).union(installed))
    names.update(name for name in installed if getattr(arguments, name))
    for name in sorted(names & absent):
        parser.error(f"the contestant {name} needs --{name} PYTHON")
    return [name for name in CONTESTANTS if name in names]


def _has_its_link(workload: Workload) -> bool:
    if workload.has_slow_link:
        try:
            with loopback.private_network(SLOW_LINK):
                pass
        except OSError as error:
            print(f"{workload.name} is skipped: {error}", file=sys.stderr)
            return False
    return True


def _gpu(parser: argparse.ArgumentParser) -> str:
    import torch

    if not torch.cuda.is_available():
        parser.error("a workload on cuda needs a GPU, and PyTorch finds none")
    return torch.cuda.get_device_name()


def _race(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> list[Result]:
    if arguments.rounds < 1 or (arguments.steps is not None and arguments.steps < 1):
        parser.error("--rounds and --steps must be at least 1")
    if arguments.leaders and not (arguments.json and arguments.json.exists()):
        parser.error("--leaders needs earlier rounds, in the file that --json names")
    if arguments.fill and (arguments.warm or arguments.json or arguments.chart):
        parser.error("--fill times nothing, so it takes no --warm, --json or --chart")
    interpreters = _interpreters(parser, arguments)
    names = _contestants(parser, arguments, interpreters)
    workloads = [WORKLOADS[name] for name in dict.fromkeys(arguments.workloads)]
    workloads = [
        workload
        for workload in workloads
        if any(CONTESTANTS[name].runs(workload) for name in names) and _has_its_link(workload)
    ]
    if not workloads:
        parser.error("none of these contestants runs any of these workloads")
    gpu = _gpu(parser) if any(workload.on_gpu for workload in workloads) else None
    caches = arguments.caches.resolve()
    try:
        caches.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--caches: {error}")
    path = arguments.json or caches / time.strftime("race-%Y%m%d-%H%M%S.json")
    try:
        done = {(e.work, e.machine): e for e in results.load([path] if path.exists() else [])}
    except ValueError as error:
        parser.error(f"--json: {error}")
    rates = {each.machine: each.rates for each in done.values()}.get(report.machine())
    rates = rates or backend_rates()
    if not (arguments.contestants or arguments.all_contestants or results.has_wide_gap(rates)):
        names.remove(FUSED_ATEN)
    rounds, steps = 0 if arguments.fill else arguments.rounds, arguments.steps or sys.maxsize
    race = Race(names, rounds, caches, arguments.warm, interpreters, steps)
    if arguments.fill:
        failures = [each.failure for work in workloads for each in race.on(work) if each.failure]
        parser.exit(int(bool(failures)), "".join(f"{failure}\n" for failure in failures))
    print(f"The figures go to {path}", file=sys.stderr)
    code = results.code_digest()
    for each in done.values():
        if each.code == code and (eager := each.counted(EAGER["1"])):
            race.eager_runs[WORKLOADS[each.work].model] = eager.runs[0]
    for workload in workloads:
        machine = f"{gpu}, {report.machine()}" if workload.on_gpu else report.machine()
        earlier = done.get((workload.name, machine))
        if earlier and earlier.code != code:
            print(f"{workload.name}: the code has changed, so it starts anew", file=sys.stderr)
            earlier = None
        chosen = _leaders(names, earlier) if arguments.leaders and earlier else names
        entries = replace(race, contestants=chosen).on(workload)
        result = Result(workload.name, machine, rates, entries, code)
        done[workload.name, machine] = result = result.after(earlier) if earlier else result
        results.save(done.values(), path)
        print(report.details(result), end="\n\n", flush=True)
    return list(done.values())


def _leaders(names: list[str], earlier: Result) -> list[str]:
    ours = [name for name in (FUSED, FUSED_ATEN) if name in names]
    rivals = [peer.name for peer in map(earlier.rival, ours) if peer]
    return [name for name in names if name in (*ours, *rivals)] if rivals else names


def _reload(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> list[Result]:
    for name, value in vars(arguments).items():
        if name not in ("redraw", "chart", "json") and value != parser.get_default(name):
            parser.error(f"--redraw runs nothing, so it takes no --{name.replace('_', '-')}")
    try:
        done = results.load(arguments.redraw)
    except ValueError as error:
        parser.error(f"--redraw: {error}")
    if not done:
        parser.error("--redraw: these files hold no workload")
    if arguments.json:
        results.save(done, arguments.json)
    print(*map(report.details, done), sep="\n\n", end="\n\n")
    return done


def _draw(done: list[Result], path: Path | None) -> None:
    from benchmarks import chart

    if path is None:
        # A partial race must not replace the README's chart.
        complete = chart.common_bars(done)
        if missing := [name for name in DEFAULT_WORKLOADS if name not in complete]:
            print(f"No chart without {', '.join(missing)}; --chart draws one", file=sys.stderr)
            return
        done, path = [each for each in done if each.work in DEFAULT_WORKLOADS], _README_CHART
    chart.draw(done, path)
    print(f"The chart is in {path}", file=sys.stderr)


def main(words: list[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(words)
    for flag, path in (("--json", arguments.json), ("--chart", arguments.chart)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            parser.error(f"{flag}: {path} is not a file in a folder that exists")
    done = (_reload if arguments.redraw else _race)(parser, arguments)
    order = [*DEFAULT_WORKLOADS, *WORKLOADS]
    done.sort(key=lambda result: order.index(result.work))
    print(report.summary(done), flush=True)
    _draw(done, arguments.chart)
    return int(any(entry.failure for result in done for entry in result.entries))


if __name__ == "__main__":
    sys.exit(main())
