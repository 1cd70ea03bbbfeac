"""Checks the answers of every installed engine on two tiny models. Then serves random weights of real shapes
under load, and writes predicted beside measured memory and speed. It needs no network."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import copying
import report
import shapes
from load import DEADLINE, check_answers, run_load
from small_card import leaving_free

import launcher
from launcher.cli.checkup import engine_states
from launcher.config import load_settings
from launcher.errors import StokerError, during, usage_error
from launcher.facts.sample_model import sample_facts
from launcher.planning.ranking import require_known_backend
from launcher.tuning.gauge import Gauge
from launcher.units import GIB, parse_version

PASSED_ON = ("context", "concurrency", "quantize", "devices", "engine_python", "profile", "force")
LOG = "hardware-check.log"  # of the rows that failed
CONTEXT_ON_A_CPU = 2048  # Reading a longer prompt takes it many minutes.


class Check:
    def __init__(self, options, scratch, engines_home):
        self._options, self._scratch = options, scratch
        self._free = options.leave_free and int(options.leave_free * GIB)
        self._flags = {
            name: getattr(options, name) for name in PASSED_ON if getattr(options, name) is not None
        }
        # A home of its own: it learns nothing from earlier starts, and leaves no copies behind.
        self._flags |= {"home": scratch / "home", "shared_home": engines_home}
        self._facts = sample_facts(load_settings(self._flags))
        self._flags |= {"offline": True, "no_install": True}
        if not self._facts.machine.accelerators:
            self._flags.setdefault("context", CONTEXT_ON_A_CPU)
        self._python = _python_with_transformers(self._facts.environments)
        self._private = (scratch, engines_home, Path.home())
        self.rows, self._skipped = [], []

    def run(self):
        engines, models = list(self._engines()), list(self._models())
        self.write()  # A folder that cannot be written should not cost a whole run.
        (self._options.out / LOG).unlink(missing_ok=True)
        for name in models if engines else ():
            folder = self._scratch / name
            for engine in engines:
                try:
                    self._measure(engine, folder)
                except Exception as error:  # One failure must not cost the other rows.
                    why = " ".join(str(error).split()) or type(error).__name__
                    evidence = getattr(error, "details", {}).get("evidence", [])
                    self.rows.append({"model": name, "backend": engine, "error": why, "evidence": evidence})
                    _say(f"Failed: {why}", *evidence)
                    self._keep_logs(f"{name} on {engine}")
                shutil.rmtree(self._scratch / "home/logs", ignore_errors=True)
                shutil.rmtree(self._scratch / "home/prepared", ignore_errors=True)
                self.write()
            shutil.rmtree(folder, ignore_errors=True)

    def write(self):
        return report.write(self._options.out, self._facts.machine, self.rows, self._skipped, self._private)

    def _keep_logs(self, what):
        with open(self._options.out / LOG, "ab") as kept:
            for log in sorted(self._scratch.glob("home/logs/*")):
                kept.write(f"==> {what}: {log.name}\n".encode() + log.read_bytes())

    def _skip(self, what, why):
        self._skipped.append({"what": what, "why": why})

    def _engines(self):
        named = [require_known_backend(name.lower(), self._facts).name for name in self._options.backend]
        for engine in engine_states(self._facts):
            if named and engine.backend not in named:
                continue
            if engine.state == "installed":
                yield engine.backend
            elif engine.state == "installable":
                self._skip(engine.backend, f"It is not installed: `serve install {engine.backend}`.")
            else:
                self._skip(engine.backend, engine.detail)

    def _models(self):
        if self._options.only:
            yield from self._options.only
            return
        yield from copying.CONFIGS
        for kind, name in shapes.choose(self._facts.machine, self._free).items():
            if name:
                yield name
            else:
                self._skip(f"the {kind} model", "Even the smallest is too large for the free memory or disk.")

    def _measure(self, engine, folder):
        if not folder.exists():
            _make_model(self._python, folder)
        what, machine, flags = f"{folder.name} on {engine}", self._facts.machine, self._flags
        if folder.name in copying.CONFIGS:
            flags = {**flags, "context": copying.CONTEXT}
        with leaving_free(self._free, self._python):
            try:
                plan = launcher.plan(folder, backend=engine, **flags).to_json()
            except StokerError as refusal:
                return self._skip(what, refusal.message)
            if plan["device"] == "cpu" and machine.accelerators:
                return self._skip(what, "It would run on the CPU, and this machine has an accelerator.")
            _say(f"Serving {what}")
            flags = {**flags, "dtype": plan["dtype"]}  # Or the doubt about random weights would try another.
            with Gauge(machine, plan) as gauge, launcher.serve(folder, backend=engine, **flags) as server:
                # The server's own plan, which differs from the first if a start had to be tried again.
                gauge.pid, plan = server.engine_pid, server.plan.to_json()
                right_answers = check_answers(server.url) if folder.name in copying.CONFIGS else None
                measured, peaks = run_load(server.url, plan), gauge.peaks()
        measured |= {
            "right_answers": right_answers,
            "memory": max(peaks, default=None),
            "memory_by_device": peaks,
            "memory_from": gauge.method,
        }
        del plan["command"], plan["rejected"]
        return self.rows.append({"model": folder.name, "backend": engine, "plan": plan, "measured": measured})


def _share_compiled_kernels(home, own_home):
    own_home.mkdir()
    for name in ("builds", "caches"):
        if (home / name).is_dir():
            (own_home / name).symlink_to(home / name)


def _python_with_transformers(environments):
    able = [found for found in environments if {"torch", "transformers"} <= found.packages.keys()]
    if not able:
        raise usage_error(
            "The check makes its weights with transformers.", "Run `./serve install transformers`."
        )
    best = max(
        able, key=lambda found: (parse_version(found.packages["transformers"]), found.accelerator != "cpu")
    )
    return best.executable


def _make_model(python, folder):
    _say(f"Making the weights of {folder.name}")
    command = [
        python,
        Path(__file__).with_name("make_model.py"),
        folder,
        json.dumps(shapes.CONFIGS[folder.name]),
    ]
    env = {**os.environ, "HF_HUB_OFFLINE": "1"}
    made = subprocess.run(command, capture_output=True, text=True, env=env, timeout=DEADLINE)
    if made.returncode:
        shutil.rmtree(folder, ignore_errors=True)
        last_line = made.stderr.strip().rpartition("\n")[2]
        raise RuntimeError(f"The weights could not be made (code {made.returncode}): {last_line}")


def _say(*lines):
    print(*lines, sep="\n", file=sys.stderr, flush=True)


def _gibibytes(text):
    if not 0 < float(text) < 2**20:
        raise ValueError(text)
    return float(text)


def _parse():
    parser = argparse.ArgumentParser("scripts/check-hardware", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path(), metavar="FOLDER", help="for hardware-check.md and .json")
    add("--backend", nargs="+", default=[], metavar="NAME", help="only these engines")
    add("--only", nargs="+", choices=shapes.CONFIGS, metavar="SHAPE", help="of: %(choices)s")
    add("--leave-free", type=_gibibytes, metavar="GIB", help="hold the rest of the first card's memory")
    for name in PASSED_ON:
        action = "store_true" if name == "force" else "store"
        add(f"--{name.replace('_', '-')}", action=action, default=None, help="as for serve")
    return parser.parse_args()


def main():
    options, settings = _parse(), load_settings({})
    has_own_engines = any(settings.home.glob("engines/*"))
    engines_home = settings.home if has_own_engines else settings.shared_home or settings.home
    # The user's other settings, such as a key or a profile, are for their own servers.
    for name in [name for name in os.environ if name.startswith("STOKER_")]:
        del os.environ[name]
    settings.home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="hardware-check-", dir=settings.home) as scratch:
        os.environ["STOKER_CONFIG"] = str(no_settings := Path(scratch, "settings.toml"))
        no_settings.touch()
        _share_compiled_kernels(settings.home, Path(scratch, "home"))
        check = Check(options, Path(scratch), engines_home)
        check.run()
        print(check.write(), end="")
    _say(f"Wrote {options.out / 'hardware-check.md'} and {options.out / 'hardware-check.json'}")
    return 0 if check.rows and not any("error" in row for row in check.rows) else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the weights are removed.
    try:
        with during("plan"):
            sys.exit(main())
    except StokerError as error:
        _say(f"{error.message} {error.fix}")
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
