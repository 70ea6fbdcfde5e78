"""What the TPU compiler expects a function's configs to cost. Nothing is run, timed or checked.

The compiler has a process of its own. There it cannot crash a search, take a real TPU from its
user, or ask the network where it is.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from importlib import metadata
from typing import Any

import jax
import numpy as np

from tpugraphs import jax_internals
from tpugraphs.data.arrays import AnyArray
from tpugraphs.data.configs import Configs
from tpugraphs.data.record import ESTIMATED
from tpugraphs.data.schema import OPCODE_IDS
from tpugraphs.errors import InputError
from tpugraphs.tuning.cycles import estimated_cycles
from tpugraphs.tuning.runner import ResultCache, Runner, Trial, failed
from tpugraphs.tuning.space import SearchSpace, signature_of

TOPOLOGIES = {"tpu-v3": "v3:2x2", "tpu-v5e": "v5e:2x2"}
WITHOUT_A_TPU = {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}
_VARIABLES = WITHOUT_A_TPU | {
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


class CompilationError(Exception):
    """The compiler refused a program, or crashed on it."""


class Compiler:
    """Starts when it is first needed, and again after a crash."""

    def __init__(self, target: str) -> None:
        try:
            self.version = metadata.version("libtpu")
        except metadata.PackageNotFoundError as error:
            raise InputError(
                'estimates need the TPU compiler. Install the extra: pip install ".[tpu]", in a '
                "clone of tpugraphs."
            ) from error
        self.target = target
        self._process: subprocess.Popen[str] | None = None

    def compile(self, stablehlo: str) -> str:
        """The optimised HLO text."""
        if self._process is None:
            self._start()
        return self._ask(stablehlo)

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            with suppress(BrokenPipeError), self._log, self._process:
                self._process = None

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - It lives as long as the process.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, TOPOLOGIES[self.target]],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=os.environ | _VARIABLES,
            start_new_session=True,  # Or Ctrl-C would look like a crash, and be cached as one.
        )
        try:
            self._ask("")
        except CompilationError as error:
            raise InputError(
                f"the TPU compiler does not start ({error}). Install the tpu extra again, so that "
                "libtpu matches JAX."
            ) from error

    def _ask(self, request: str) -> str:
        process = self._process
        assert process is not None and process.stdin and process.stdout  # noqa: PT018
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=process.stdin, flush=True)
        if not (line := process.stdout.readline()).endswith("\n"):
            self._log.seek(0)
            last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            self.close()
            raise CompilationError(f"it crashed: {last[:200]}")
        succeeded, text = json.loads(line)
        if not succeeded:
            raise CompilationError(text)
        return text


class TpuEstimator(Runner):
    def __init__(self, space: SearchSpace, args: tuple[Any, ...], compiler: Compiler) -> None:
        device = (
            f"{ESTIMATED}: the compiler's cycles for {compiler.target}, neither measured nor "
            f"checked (libtpu {compiler.version}, JAX {jax.__version__})"
        )
        # Trials that were cached without this mark may have miscounted a loop's runs.
        loops = ["exact loop counts"] * (OPCODE_IDS["while"] in space.graph.node_opcode)
        super().__init__(device, ResultCache(space.key, device, *loops))
        self._space, self._compiler = space, compiler
        self._signature = signature_of(space, args)
        self._arrays = self._signature.arrays(args)

    def runtimes(self, trials: Sequence[Trial]) -> AnyArray:
        """In cycles."""
        return np.array([trial.cycles for trial in trials], float)

    def speedup(self, config: Configs) -> float:
        (cycles,) = self.runtimes(self.measure(config))
        return max(self._original_cycles / float(cycles), 1.0)

    @cached_property
    def _original_cycles(self) -> int:
        try:
            return self._cycles(self._space.original)
        except CompilationError as error:
            raise InputError(
                f"the function has no estimate for {self._compiler.target} as it is. "
                f"{failed(error).failure}"
            ) from error

    def _try_group(
        self, configs: Mapping[str, Configs], advance: Callable[[], None]
    ) -> dict[str, Trial]:
        _ = self._original_cycles  # If the original fails, no config is to blame.
        trials = {}
        for key, config in configs.items():
            try:
                trials[key] = Trial(cycles=self._cycles(self._space.apply(config)))
            except CompilationError as error:
                trials[key] = failed(error)
            advance()
        return trials

    def _cycles(self, function: Any) -> int:
        lowered = (
            self._signature.jit(function).trace(*self._arrays).lower(lowering_platforms=("tpu",))
        )
        if cycles := estimated_cycles(self._compiler.compile(lowered.as_text())):
            return cycles
        raise CompilationError("the compiled code carries no estimates")


def _serve(topology: str) -> None:
    """Answers each line of JSON with one. An empty program only asks whether it is ready."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The compiler prints too.
    compile_program = jax_internals.tpu_compiler(topology)
    for line in sys.stdin:
        try:
            reply = True, (program := json.loads(line)) and compile_program(program)
        except Exception as error:
            reply = False, str(error)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
